"""What we add for users' files: weightings, linear models, label counts, folds and the blend."""
