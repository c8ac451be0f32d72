"""Hypothesis strategies for formats and layouts."""

from hypothesis import strategies as st

from workbench.core import FORMATS, BlockOrder, Layout, WeightForm, parse_format

_VARIANTS = [
    *(f"{name}:" for name, row in FORMATS.items() if not row.is_plain),
    "fp8:element=e5m2,",
    "mxfp6:element=e3m2,",
    "int4:zero_point=false,",
    "int8:zero_point=true,",
]


@st.composite
def _scaled_formats(draw):
    text = draw(st.sampled_from(_VARIANTS))
    text += draw(st.sampled_from(["", "block=tensor,", "block=channel,", "block=3,", "block=2x3,"]))
    scales = ["", "scale=fp32", "scale=fp16", "scale=bf16", "scale=e4m3"]
    if not parse_format(text).zero_point:
        scales.append("scale=e8m0")
    return parse_format(text + draw(st.sampled_from(scales)))


scaled_formats = _scaled_formats()
formats = scaled_formats | st.sampled_from(list(FORMATS.values()))
shapes = st.lists(st.integers(0, 7) | st.integers(1, 7), max_size=4).map(tuple)
layouts = st.builds(
    Layout,
    fold=st.sampled_from([1, 1, 2, 3]),
    transposed=st.booleans(),
    tile=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    block_order=st.sampled_from(BlockOrder),
)
forms = st.builds(WeightForm, formats, layouts, st.sampled_from([1, 5, 32]))
