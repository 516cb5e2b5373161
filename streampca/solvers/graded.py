"""Small eigenpairs beside much larger columns, which whitening must divide by.

An ordinary decomposition is accurate only beside the largest eigenvalue. The correlation matrix
does not see the columns' units, and Jacobi's SVD of its factor keeps each column's own accuracy.
"""

import numpy as np

from streampca.arrays import Array
from streampca.errors import ConvergenceError
from streampca.solvers.direct import check_room
from streampca.solvers.rank import NUMERICAL_RANK
from streampca.solvers.symmetric import Eigen, Symmetric
from streampca.stopping import native_call

# Columns whose deviations are within this ratio hide nothing that their correlations would show.
_ALIKE = 10
# A column is a sum of others once they leave less than this share of its variance: rounding error.
_DEPENDENT = 4e-15
# The factor, the vectors, their ordered copy, and the workspace of Jacobi's SVD.
_COPIES = 5
# Jacobi's SVD takes about as long as an ordinary decomposition of this many times the operations.
_SLOWDOWN = 30


def regraded(matrix: Symmetric, rough: Eigen, room: float) -> Eigen:
    """The same eigenpairs, found again if the columns' units have hidden some of them."""
    size, count = len(matrix), len(rough.vectors)
    resolved = int((rough.values[:count] > NUMERICAL_RANK * rough.values[0]).sum())
    lengths = np.sqrt(matrix.lower.diagonal().clip(0))
    deviations = lengths * matrix.factors
    if resolved == count or deviations.max() < _ALIKE * deviations[deviations > 0].min():
        return rough
    check_room(count, _COPIES * 8 * size**2 + rough.vectors.nbytes, room)
    with native_call(_SLOWDOWN * size**3):
        inverse = np.divide(1, lengths, out=np.zeros(size), where=deviations > 0)
        factor, rank = _factor_of(Symmetric(matrix.lower, inverse))
        if rank <= resolved:
            return rough
        factor *= deviations
        values, vectors = _jacobi(factor)
    return Eigen(values, np.ascontiguousarray(vectors[:count]), is_graded=True)


def _factor_of(correlations: Symmetric) -> tuple[Array, int]:
    """F such that FᵀF is the matrix, and the matrix's numerical rank."""
    from scipy.linalg import lapack

    factor, order, found, _ = lapack.dpstrf(
        correlations.for_lapack(), tol=_DEPENDENT, overwrite_a=True
    )
    factor = np.triu(factor)
    factor[found:] = 0
    return factor[:, np.argsort(order)], int((factor.diagonal() ** 2 > NUMERICAL_RANK).sum())


def _jacobi(factor: Array) -> tuple[Array, Array]:
    from scipy.linalg import lapack

    # In LAPACK's letters: C for columns of any scale; only V; and no small value is given up.
    jobs = {"joba": 0, "jobu": 3, "jobv": 0, "jobr": 0, "jobt": 0, "jobp": 0}
    values, _, vectors, scaling, _, failure = lapack.dgejsv(factor, overwrite_a=True, **jobs)
    if failure:
        raise ConvergenceError("The columns' scales are too far apart to whiten. Use scale=True.")
    return np.square(values * (scaling[0] / scaling[1])), vectors.T
