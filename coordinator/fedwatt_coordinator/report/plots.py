"""Matplotlib helpers shared by the plots of sweeps and of the tuner."""

from matplotlib.axes import Axes
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter


def log_scale(axes: Axes, which: str = "xy") -> None:
    """Make the axes named in `which` logarithmic, with plain numbers as labels. Call this after all data is drawn.

    Matplotlib's own labels overlap when an axis spans less than a factor of ten.
    """
    for name in which:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        low, high = axis.get_view_interval()
        multiples = (1,) if high > 300 * low else (1, 2, 5)  # the wider the span, the fewer ticks in each decade
        axis.set_major_locator(LogLocator(subs=multiples if high > 8 * low else "all"))
        if high < 2 * low:  # its labels have many digits
            axis.set_major_locator(MaxNLocator(4))
        axis.set_major_formatter(FormatStrFormatter("%g"))
        axis.set_minor_formatter(NullFormatter())
