"""Whether a layout lays its rows end to end."""

from ..types import Layout
from .checked import CheckedLayout
from .collated import AsCollatedLayout
from .flat import FlatLayout, SharedPrefixLayout


def is_padding_free(layout: Layout) -> bool:
    """As far as is known before the model can run."""
    if isinstance(layout, CheckedLayout):
        return is_padding_free(layout.fast)
    return isinstance(_usual(layout), FlatLayout | SharedPrefixLayout)


def surely_padding_free(layout: Layout) -> bool:
    """Whether its memory follows the rows' own tokens. All ranks must call this, since it may make a probe."""
    layout = _usual(layout.chosen if isinstance(layout, CheckedLayout) else layout)
    return is_padding_free(layout) and not (isinstance(layout, SharedPrefixLayout) and layout.model.pads_to_the_longest)


def _usual(layout: Layout) -> Layout:
    return layout.usual if isinstance(layout, AsCollatedLayout) else layout
