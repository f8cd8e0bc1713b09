"""Checks a container's variables against the options that its service really has."""

from kvrelay.operator.settings import OperatorSettings
from kvrelay.runtime.settings import FrontendSettings, WorkerSettings

SETTINGS = {
    "frontend": FrontendSettings,
    "prefill": WorkerSettings,
    "decode": WorkerSettings,
    "operator": OperatorSettings,
}


def parse(component, env):
    """A service ignores a variable that it does not know, so a misspelt one is caught here."""
    given = {
        name.removeprefix("KVRELAY_").lower(): value
        for name, value in env.items()
        if name.startswith("KVRELAY_")
    }
    known = {name for settings in SETTINGS.values() for name in settings.model_fields}
    assert given.keys() <= known
    fields = SETTINGS[component].model_fields
    return SETTINGS[component](
        _env_prefix="NOT_FROM_THE_TESTS_ENVIRONMENT_",
        **{name: value for name, value in given.items() if name in fields and value is not None},
    )
