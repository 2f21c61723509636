"""Fast Gaussian processes on Pyro, with kernels as plugins.

The public names are listed in ``__init__.pyi``. Each loads on first use, so importing gpframe does not
import torch or scikit-learn.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
