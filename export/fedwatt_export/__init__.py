"""Turn a PyTorch model into a bundle that devices can train without PyTorch."""

from fedwatt_export.bundling import Exported, export
from fedwatt_export.errors import ExportError

__all__ = ["ExportError", "Exported", "export"]
