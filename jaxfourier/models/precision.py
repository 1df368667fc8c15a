"""The precision of the model's matrix multiplications.

No other code of the model or its training decides how they round.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxfourier.config.settings import PrecisionName

_Multiply = Callable[[Array, Array], Array]
_Gradients = Callable[[Array, Array, Array], tuple[Array, Array]]


@dataclass(frozen=True)
class Precision:
    """Multiplies matrices in one of the precisions that a study can choose."""

    name: PrecisionName = "float32"
    for_cpu: bool = True
    """Whether mixed-precision multiplications take the form that XLA's CPU kernels need."""

    @property
    def is_mixed(self) -> bool:
        return self.name == "mixed"

    def linear(
        self, state: Float[Array, "rows inputs"], weight: Float[Array, "inputs outputs"]
    ) -> Float[Array, "rows outputs"]:
        """Multiply the states by one of a block's weight matrices."""
        if self.is_mixed:
            gradients = _cpu_linear_gradients if self.for_cpu else _linear_gradients
            return _mixed(_matmul, gradients, state, weight)
        if self.name == "bfloat16":
            return (rounded(state) @ rounded(weight)).astype(state.dtype)
        return self._float32_matmul(state, weight)

    def head(
        self, state: Float[Array, "rows width"], head: Float[Array, "classes width"]
    ) -> Float[Array, "rows classes"]:
        """Multiply the states by the output layer's matrix."""
        if self.is_mixed and self.for_cpu:
            return _mixed(_cpu_head, _cpu_head_gradients, state, head)
        if self.is_mixed:
            return self.linear(state, head.T)
        return self._float32_matmul(state, head, transposed=True)

    def einsum(self, subscripts: str, left: Array, right: Array) -> Array:
        """Compute an einsum. Each axis must appear in at least two of the operands and result."""
        if self.is_mixed:
            form = self.for_cpu, subscripts
            return _mixed(partial(_einsum, *form), partial(_einsum_gradients, *form), left, right)
        return jnp.einsum(subscripts, left, right, precision=self._float32_precision)

    @property
    def _float32_precision(self) -> str:
        # By default, TPUs round float32 operands to bfloat16, and recent GPUs to TF32.
        return "tensorfloat32" if self.name == "tensorfloat32" else "highest"

    def _float32_matmul(self, state: Array, weight: Array, transposed: bool = False) -> Array:
        def multiply() -> Array:
            wide = widened(weight.T if transposed else weight)
            return jnp.matmul(state, wide, precision=self._float32_precision)

        if weight.dtype.itemsize >= 4:
            return multiply()
        # The branch delays the cast to float32 until the state is ready. Without it, the compiler
        # casts every matrix first, which triples the memory of a 16-bit model.
        shape = len(state), weight.shape[0 if transposed else 1]
        return jax.lax.cond(jnp.isnan(state).all(), lambda: jnp.full(shape, state[0, 0]), multiply)


EXACT = Precision()


def widened(array: Array) -> Array:
    """Cast to at least float32. Weights may be stored in 16 bits, but arithmetic needs more."""
    return jnp.astype(array, jnp.result_type(array, jnp.float32))


def rounded(array: Array) -> Array:
    """Round to bfloat16, as a mixed-precision multiplication does with its operands."""
    return array.astype(jnp.bfloat16)


@jax.custom_jvp
def with_gradient_of(value: Array, _equal: Array) -> Array:
    """Return `value`, with the gradient of `_equal`.

    Nothing reads the value of `_equal`, so the compiler drops its matrix multiplication.
    """
    return value


with_gradient_of.defjvp(lambda values, tangents: (values[0], tangents[1]))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mixed(multiply: _Multiply, gradients: _Gradients, left: Array, right: Array) -> Array:
    """Multiply with custom gradients, since JAX's own would multiply by a float32 cotangent."""
    return multiply(left, right)


_mixed.defvjp(
    lambda multiply, _, *operands: (multiply(*operands), operands),
    lambda _, gradients, operands, cotangent: gradients(*operands, cotangent),
)


def _einsum(for_cpu: bool, subscripts: str, left: Array, right: Array) -> Array:
    if for_cpu:  # The CPU has no bfloat16 kernel for most axis orders. This gives the same values.
        return jnp.einsum(
            subscripts, *(jax.lax.reduce_precision(operand, 8, 7) for operand in (left, right))
        )
    return jnp.einsum(subscripts, rounded(left), rounded(right), preferred_element_type=left.dtype)


def _einsum_gradients(
    for_cpu: bool, subscripts: str, left: Array, right: Array, cotangent: Array
) -> tuple[Array, Array]:
    left_axes, right_axes, result_axes = subscripts.replace("->", ",").split(",")
    return (
        _einsum(for_cpu, f"{result_axes},{right_axes}->{left_axes}", cotangent, right),
        _einsum(for_cpu, f"{result_axes},{left_axes}->{right_axes}", cotangent, left),
    )


def _matmul(left: Array, right: Array) -> Array:
    return jnp.matmul(rounded(left), rounded(right), preferred_element_type=jnp.float32)


def _linear_gradients(state: Array, weight: Array, cotangent: Array) -> tuple[Array, Array]:
    """Return both gradients. That of a bfloat16 weight is summed in float32, and rounded once."""
    operands = rounded(state).T, rounded(cotangent)
    return _matmul(cotangent, weight.T), jnp.matmul(*operands, preferred_element_type=weight.dtype)


# On a CPU, XLA's matrix multiplication gains from bfloat16 only with a float32 result and no
# transposed operand. So these functions transpose the small arrays, and never a weight.


def _cpu_linear_gradients(state: Array, weight: Array, cotangent: Array) -> tuple[Array, Array]:
    return _cpu_head(cotangent, weight), _matmul(_transposed(state), cotangent).astype(weight.dtype)


def _cpu_head(state: Array, head: Array) -> Array:
    return _transposed(_matmul(head, _transposed(state)))


def _cpu_head_gradients(state: Array, head: Array, cotangent: Array) -> tuple[Array, Array]:
    return _matmul(cotangent, head), _matmul(_transposed(cotangent), state).astype(head.dtype)


def _transposed(matrix: Float[Array, "rows columns"]) -> Float[Array, "columns rows"]:
    """Transpose in two halves, since XLA would fold a plain transpose into the multiplication."""
    return jnp.concatenate([half.T for half in jnp.split(matrix, [len(matrix) // 2])], axis=1)
