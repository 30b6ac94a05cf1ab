"""Whether a layout lays its rows end to end."""

from ..types import Layout
from .checked import CheckedLayout
from .collated import AsCollatedLayout
from .flat import FlatLayout, SharedPrefixLayout


def is_padding_free(layout: Layout) -> bool:
    """As far as is known before the model can run."""
    if isinstance(layout, CheckedLayout):
        return is_padding_free(layout.fast)
    return isinstance(layout.usual if isinstance(layout, AsCollatedLayout) else layout, FlatLayout | SharedPrefixLayout)


def surely_padding_free(layout: Layout) -> bool:
    """All ranks must call this, since it may make the layout's check."""
    return is_padding_free(layout.chosen if isinstance(layout, CheckedLayout) else layout)
