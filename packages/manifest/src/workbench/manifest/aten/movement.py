"""Ops that do no arithmetic: views, copies and factories."""

from workbench.manifest.aten.terms import Operands, each
from workbench.manifest.work import TensorArg, Work


def _touches_nothing(op: Operands) -> Work:
    tensors = {name: 0 for name, value in op.args.items() if isinstance(value, TensorArg)}
    return Work(0, tensors, tensors | {str(index): 0 for index in range(len(op.outputs))})


def _ignores_self(op: Operands) -> Work:
    return Work(0, {"self": 0})


def _copies_part(op: Operands) -> Work:
    return Work(0, {"self": min(op.source.elements, op.result.elements)})


def _triangle(op: Operands, lower: bool) -> Work:
    *_, rows, columns = op.source.shape
    diagonal = (op["diagonal"] or 0) + lower
    below = sum(min(max(row + diagonal, 0), columns) for row in range(rows))
    kept = below if lower else rows * columns - below
    return Work(0, {"self": op.source.elements // (rows * columns or 1) * kept})


VIEWS = each(
    """alias as_strided broadcast_to chunk conj _conj detach diagonal expand expand_as
    imag lift_fresh movedim narrow _neg_view permute real _reshape_alias select slice split
    split_with_sizes squeeze swapaxes t transpose unbind unflatten unfold _unsafe_view
    unsafe_split unsafe_split_with_sizes unsqueeze view view_as view_as_complex view_as_real""",
    _touches_nothing,
)

COPIES = {
    **each(
        """_to_copy alias_copy block_diag cat channel_shuffle clone complex constant_pad_nd
        diag_embed diagonal_backward expand_copy flip im2col lift_fresh_copy _local_scalar_dense
        one_hot permute_copy pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
        reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d
        replication_pad3d roll rot90 select_backward slice_backward split_with_sizes_copy
        squeeze_copy stack t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy
        view_as_complex_copy view_as_real_copy view_copy""",
        lambda op: Work(0),
    ),
    **each(
        """as_strided_copy diagonal_copy narrow_copy select_copy slice_copy upsample_nearest1d
        upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d""",
        _copies_part,
    ),
    **each(
        "diagonal_scatter select_scatter slice_scatter as_strided_scatter",
        lambda op: Work(0, {"self": op.source.elements - op["src"].elements}),
    ),
    "copy": _ignores_self,
    "tril": lambda op: _triangle(op, lower=True),
    "triu": lambda op: _triangle(op, lower=False),
}

FACTORIES = {
    **each(
        """arange eye fill full full_like hamming_window hann_window linspace logspace new_full
        new_ones new_zeros ones ones_like scalar_tensor tril_indices triu_indices zero zeros
        zeros_like _efficientzerotensor""",
        _ignores_self,
    ),
    **each(
        "empty empty_like empty_permuted empty_strided new_empty new_empty_strided",
        _touches_nothing,
    ),
}

RANDOM = {
    **each(
        "exponential normal rand rand_like randint randint_like randn randn_like random randperm "
        "uniform",
        _ignores_self,
    ),
    "multinomial": lambda op: Work(op.source.elements + op.result.elements),
    # Given no `p`, it takes its chances from `self`.
    "bernoulli": lambda op: Work(0) if op["p"] is None and not op.in_place else _ignores_self(op),
}
