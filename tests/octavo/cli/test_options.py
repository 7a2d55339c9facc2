from dataclasses import fields

import pytest
import typer
from typer.testing import CliRunner

from octavo.cli.options import with_settings
from octavo.supervisor.layout import ServerSettings
from octavo_core.errors import StartupError
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.service import ServiceSettings
from octavo_core.settings.worker import WorkerSettings


def parse(arguments=(), env=None):
    parsed = []

    def command(routing: RouterSettings, planning: PlannerSettings, service: ServiceSettings):
        parsed.extend([routing, planning, service])

    app = typer.Typer()
    app.command()(with_settings(command))
    result = CliRunner().invoke(app, list(arguments), env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return parsed


GIVEN = [
    RouterSettings(api_key=("a,b", "c"), routing_policy="round-robin"),
    PlannerSettings(enable_prefix_caching=False),
    ServiceSettings(port=0, drain_timeout=0.5),
]


def test_flags_fill_their_groups():
    flags = "--api-key a,b --api-key c --routing-policy round-robin --no-enable-prefix-caching"
    assert parse([*flags.split(), "--port=0", "--drain-timeout=0.5"]) == GIVEN


def test_settings_reach_a_child_through_its_environment():
    assert parse(env={k: v for group in GIVEN for k, v in group.variables().items()}) == GIVEN


def test_a_json_object_reaches_a_child_whole():
    overrides = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}, "name": "a b"}
    variables = WorkerSettings(hf_overrides=overrides).variables()
    assert WorkerSettings(hf_overrides=variables["OCTAVO_HF_OVERRIDES"]).hf_overrides == overrides


@pytest.mark.parametrize("given", ["{'a': 1}", "[1]", "", print])
def test_what_is_no_json_object_is_refused(given):
    with pytest.raises(StartupError, match="--hf-overrides must be a JSON object"):
        WorkerSettings(hf_overrides=given)


def test_a_flag_beats_its_variable():
    assert parse(["--plan-window=3"], {"OCTAVO_PLAN_WINDOW": "1"})[1].plan_window == 3


@pytest.mark.parametrize("key", ["", "two words"])
def test_a_key_that_a_variable_could_not_carry_is_refused_without_being_shown(key):
    with pytest.raises(StartupError) as refusal:
        RouterSettings(api_key=(key,))
    assert str(refusal.value) == "--api-key must be one word each time."


def test_no_flag_is_defined_twice():
    groups = [group.type for group in fields(ServerSettings)]
    names = [setting.name for group in groups for setting in fields(group)]
    assert len(names) == len(set(names))
