"""`Run`: reads the results in a run folder, for scripts and notebooks."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedwatt_common.console import require_extra
from fedwatt_coordinator.dashboard.notebook import render_for_notebook
from fedwatt_coordinator.report import projection, summarise
from fedwatt_coordinator.report.plans import status_line
from fedwatt_coordinator.report.sessions import session_rows
from fedwatt_coordinator.store.latest import latest_state_dict
from fedwatt_coordinator.store.reading import reading

if TYPE_CHECKING:
    import pandas
    import torch

_CURVE_COLUMNS = ["version", "elapsed_s", "co2e_g", "updates", "examples", "train_loss"]


class Run:
    """The results of a served or simulated run, whether it is finished, live or was killed.

    Each method reads the folder anew, and changes nothing. In Jupyter, a run displays its learning curve.

    Attributes:
        path: The run folder.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        """Open a run folder, or raise `FedwattError` if it holds no run."""
        with reading(folder := Path(path).expanduser()):
            self.path = folder.absolute()

    def report(self, **carbon: Any) -> dict[str, Any]:
        """Return what `fedwatt report --json` prints.

        Keys of the task's [carbon] table, such as `method="paper"`, price the run under those assumptions instead.
        """
        return summarise(self.path, None, **carbon)  # None: write no session log

    def curve(self) -> "pandas.DataFrame":
        """Return one row for each version, from version 0, with a column for each metric.

        The other columns are `version`, `elapsed_s`, `co2e_g` (both of the run so far), `updates`, `examples` and
        `train_loss`. A metric with one of those names gets the suffix `_metric`. A missing score is NaN.
        """
        import pandas

        versions = self.report()["curve"]
        metrics = pandas.DataFrame([version["metrics"] for version in versions], dtype=float)
        curve = pandas.DataFrame(versions)[_CURVE_COLUMNS].astype({"train_loss": float})
        return curve.join(metrics.rename(columns={name: f"{name}_metric" for name in _CURVE_COLUMNS}))

    def sessions(self) -> "pandas.DataFrame":
        """Return one row for each session, with the columns that `fedwatt report --sessions` writes.

        The main ones are `device`, `version` (the one that the session trained from), `outcome`, `started_s`,
        `ended_s`, `examples`, `energy_j` and `co2e_g`.
        """
        import pandas

        with reading(self.path) as db:
            rows = session_rows(db)
            return pandas.DataFrame(map(tuple, rows), columns=[name for name, *_ in rows.description])

    def state_dict(self) -> dict[str, "torch.Tensor"]:
        """Return the weights of the latest version, for `model.load_state_dict`.

        A served run that is live or was killed gives its latest checkpoint. A simulation has none to read, so it
        raises `FedwattError` until it has ended.
        """
        require_extra("export", ["torch"])
        import torch

        return {key: torch.from_numpy(array.copy()) for key, array in latest_state_dict(self.path).items()}

    def __repr__(self) -> str:
        return f"<Run {str(self.path)!r}. {status_line(projection.status(self.path))}>"

    def _repr_html_(self) -> str:
        """Return the HTML that Jupyter displays for this run."""
        return render_for_notebook(self.path)
