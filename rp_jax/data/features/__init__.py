"""Turning a table's columns into sparse features.

Names load on first use, so that a program that reads no table never imports Arrow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
