"""Names for the array types that the package passes around.

Each carries the dtype and rank that compiled code is promised, which ``native.packing`` checks.
In plain Python, ``Floats``, ``Integers`` and ``Flags`` may have any rank.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

type Floats = Annotated[NDArray[np.float64], np.float64, 1]
type Matrix = Annotated[NDArray[np.float64], np.float64, 2]
type Matrices = Annotated[NDArray[np.float64], np.float64, 3]
type Integers = Annotated[NDArray[np.int64], np.int64, 1]
type Table = Annotated[NDArray[np.int64], np.int64, 2]
type Flags = Annotated[NDArray[np.bool_], np.bool_, 1]
type Point = dict[str, np.ndarray]
