"""Random projections: the contract (`base`), three ways to hold a matrix (`forms`), the schemes."""
