"""The drawing of any result as a Matplotlib figure."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxfourier.analyses.core.result import Result
from jaxfourier.analyses.core.runner import RunAnalysis
from jaxfourier.errors import InputError
from jaxfourier.report.data.document import Document
from jaxfourier.report.figures import style
from jaxfourier.report.figures.circuits import FIGURES
from jaxfourier.report.views import VIEWS, main_figure
from jaxfourier.studies.pooling import by_arm


def plot(result: object, ax: Axes | None = None) -> Figure:
    """Draw the figure that the report shows for a result.

    Args:
        result: The result of an analysis of a `Subject`, such as `logit_lens`, or a circuit from
            `edge_attribution`. It may also be the result of `ablate`, `circuit`, `embeddings`,
            `compare`, `ask` or `file_errors`, or one entry of the result of `analyze`.
        ax: The Matplotlib axes to draw the figure's first panel in. By default, a new figure is
            made.

    Returns:
        A Matplotlib figure, which you may change. With `ax`, it is the figure that `ax` belongs to.

    Raises:
        InputError: If there is no figure for `result`, or `ax` is not one `Axes`.

    >>> plot(logit_lens(subject)).axes[0].get_ylabel()
    'Accuracy'
    """
    if ax is not None and not isinstance(ax, Axes):
        raise InputError(f"ax must be one Matplotlib Axes; got {ax!r:.80}.")
    figure = None
    with style.first_panel_in(ax):
        if isinstance(result, Document):
            figure = result.draw()
        elif type(result) in FIGURES:
            figure = FIGURES[type(result)](result)
        elif isinstance(result, Result):
            names = [name for name, view in VIEWS.items() if view.result is type(result)]
            if names:
                figure = main_figure(
                    by_arm([RunAnalysis("model", {}, {names[0]: result})]), names[0]
                )
    if figure is None:
        raise InputError(
            f"There is no figure for {result!r:.80}. Give what an analysis returns, such as "
            'logit_lens(subject), or analyze(source)["lens"].'
        )
    return figure if ax is None else ax.figure.figure
