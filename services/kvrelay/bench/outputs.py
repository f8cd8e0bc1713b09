"""The files that results go to. They are checked before a run, which may take an hour."""

from importlib.util import find_spec
from pathlib import Path

from kvrelay.bench.results import Results
from kvrelay.runtime.errors import StartupError

_PICTURES = (".png", ".svg", ".pdf")


class Outputs:
    def __init__(self, json_path: str | None, plot_path: str | None) -> None:
        if plot_path and Path(plot_path).suffix.lower() not in _PICTURES:
            raise StartupError(f"--plot must end in one of {', '.join(_PICTURES)}: {plot_path}")
        if plot_path and not find_spec("matplotlib"):
            raise StartupError("--plot needs matplotlib: pip install matplotlib")
        self._json = _writable(json_path) if json_path else None
        self._plot = _writable(plot_path) if plot_path else None
        if self._json and self._json == self._plot:
            raise StartupError("--output and --plot name the same file")

    def save(self, results: Results) -> None:
        if self._json:
            try:
                self._json.write_text(results.to_json(), encoding="utf-8")
            except OSError as error:
                raise _unwritable(self._json, error) from None

    def plot(self, results: Results) -> None:
        if self._plot:
            from kvrelay.bench.plot import draw

            try:
                draw(results, self._plot)
            except OSError as error:
                raise _unwritable(self._plot, error) from None


def _writable(text: str) -> Path:
    """Leaves what is there as it is."""
    path = Path(text).expanduser()
    try:
        existed = path.exists() or path.is_symlink()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise _unwritable(path, error) from None
    return path


def _unwritable(path: Path, error: OSError) -> StartupError:
    return StartupError(f"cannot write {path}: {error.strerror}")
