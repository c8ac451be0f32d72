from math import prod

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.core import TensorView
from workbench.core.views import distinct_elements

shapes = st.lists(st.integers(1, 5), min_size=1, max_size=4).map(tuple)
strided = st.builds(
    lambda axes, offset: TensorView(tuple(n for n, _ in axes), tuple(s for _, s in axes), offset),
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 20)), max_size=3),
    st.integers(0, 30),
)


def reached(view):
    steps = (grid * s for grid, s in zip(np.indices(view.shape), view.strides, strict=True))
    return np.asarray(view.offset + sum(steps))


def draw_view(data, shape):
    """The same random moves on a view and on a NumPy array of element numbers."""
    view, array = TensorView.dense(shape), np.arange(prod(shape)).reshape(shape)
    for move in data.draw(st.lists(st.sampled_from(["permute", "narrow", "expand"]), max_size=3)):
        if move == "permute":
            order = tuple(data.draw(st.permutations(range(array.ndim))))
            view, array = view.permute(order), array.transpose(order)
        elif move == "narrow":
            axis, step = data.draw(st.integers(0, array.ndim - 1)), data.draw(st.integers(1, 3))
            start = data.draw(st.integers(0, array.shape[axis] - 1))
            array = array[(slice(None),) * axis + (slice(start, None, step),)]
            view = view.narrow(axis, start, array.shape[axis], step)
        else:
            wider = (2, *(3 if size == 1 else size for size in array.shape))
            view, array = view.expand(wider), np.broadcast_to(array, wider)
    return view, array


def draw_shape(data, elements):
    shape = []
    for _ in range(2):
        shape.append(data.draw(st.sampled_from([n for n in range(1, 9) if elements % n == 0])))
        elements //= shape[-1]
    return tuple(data.draw(st.permutations([*shape, elements])))


@settings(max_examples=300)
@given(st.data(), shapes)
def test_views_agree_with_numpy(data, shape):
    view, array = draw_view(data, shape)
    np.testing.assert_array_equal(reached(view), array)
    assert view.end == array.max() + 1
    assert view.is_contiguous == array.flags.c_contiguous
    reshaped = view.reshape(new_shape := draw_shape(data, array.size))
    assert (reshaped is not None) == np.shares_memory(array, array.reshape(new_shape))
    if reshaped is not None:
        np.testing.assert_array_equal(reached(reshaped), array.reshape(new_shape))


@settings(max_examples=300)
@given(st.data(), shapes)
def test_compose_equals_a_view_of_a_copy(data, shape):
    inner, array = draw_view(data, shape)
    outer, places = draw_view(data, draw_shape(data, array.size))
    composed = inner.compose(outer)
    if composed is None:
        assert not inner.is_contiguous
    else:
        np.testing.assert_array_equal(reached(composed), array.ravel()[places])


@settings(max_examples=500)
@given(st.lists(strided, max_size=3))
def test_distinct_elements_by_brute_force(views):
    assert distinct_elements(views) == len({n for view in views for n in reached(view).flat})
