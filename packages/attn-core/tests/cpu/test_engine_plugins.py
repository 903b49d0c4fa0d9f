"""How an engine's plugin decides whether to load. The standard library's `json` plays the engine."""

import logging
from dataclasses import replace
from importlib import metadata
from unittest import mock

import pytest

from attn_core._cli import doctor
from attn_core.plugin import stand_ins
from attn_core.plugin.engines import Engine

ENGINE = Engine(
    name="motor",
    tried=("1.0",),
    hooks={"json:dumps": "... obj indent", "json:JSONDecoder.raw_decode": "self s idx"},
    register="json:register",
    replaces="nothing much",
)
RENAMED = replace(ENGINE, hooks={"json:JSONDecoder.raw_decode": "self s"})


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(stand_ins, "switched_on", lambda: {"motor"})
    monkeypatch.setattr(Engine, "version", lambda _: "2.0")
    with mock.patch("json.register", create=True) as register:
        yield register


def test_an_untried_version_with_the_hooks_is_served(register):
    ENGINE.load()
    register.assert_called_once_with()


def test_it_is_off_without_the_switch(register, monkeypatch):
    monkeypatch.setattr(stand_ins, "switched_on", set)
    ENGINE.load()
    register.assert_not_called()


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (RENAMED, "raw_decode takes (self, s, idx), where we need (self, s); install motor 1.0"),
        (replace(ENGINE, hooks={"json:dumps": "... width"}), "where we need (..., width)"),
        (replace(ENGINE, hooks={"json:gone": ""}), "in motor 2.0, json:gone cannot be loaded (AttributeError"),
    ],
)
def test_an_untried_version_without_a_hook_is_declined(register, caplog, engine, message):
    with caplog.at_level(logging.WARNING):
        engine.load()
    register.assert_not_called()
    assert message in caplog.text


@pytest.mark.parametrize(
    ("engine", "version", "switch", "status", "state"),
    [
        (ENGINE, "1.0", set(), 0, "off; ATTN_REPLACE=motor turns it on"),
        (ENGINE, "2.0", {"motor"}, 0, "on (not a version that we have tried"),
        (RENAMED, "2.0", set(), 0, "declined: it lacks a hook"),
        (RENAMED, "2.0", {"motor"}, 1, "ATTN_REPLACE has 'motor', but in motor 2.0"),
        (ENGINE, None, {"motor"}, 1, "but motor is not installed"),
    ],
)
def test_doctor_shows_the_state(capsys, monkeypatch, engine, version, switch, status, state):
    monkeypatch.setattr(
        doctor, "metadata", mock.Mock(wraps=metadata, entry_points=lambda group: [mock.Mock(load=lambda: engine)])
    )
    monkeypatch.setattr(Engine, "version", lambda _: version)
    monkeypatch.setattr(stand_ins, "switched_on", lambda: switch)
    problems = doctor._engines()
    assert len(problems) == status
    assert state in " ".join([*capsys.readouterr().out.split(), *problems])
