"""The epilogue of a table of hyperbolic distances."""

from geoattack.kernels.rows.formula import Row, Scalar, formula
from geoattack.kernels.rows.graph import total, where


@formula(float64=False, parameters=("c", "limit"))
def distances_from_products(
    products: Row, x_height: Scalar, x_scale: Scalar, y_height: Row, y_scale: Row, c: Scalar, limit: Scalar
) -> tuple[Row, Scalar]:
    """One point's distances to many, and how many of them are left at −1 because the product cannot give them.

    Those are the pairs where less than `limit` survives the subtraction, or float32 may have underflowed or overflowed.
    """
    bound, scale = x_height + (1 + x_height) * y_height, x_scale * y_scale
    excess = bound - scale * products
    reliable = (excess > limit * bound + 1e-30 * (1 + scale)) & (excess < 1e18)
    return where(reliable, excess.acosh1p() * (1 / c.sqrt()), -1), total(where(reliable, 0, 1))
