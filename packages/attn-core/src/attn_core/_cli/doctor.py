"""`attn doctor`. Each section prints what it finds and returns its problems, each with a remedy."""

import platform
from collections.abc import Callable
from importlib import metadata

import torch
import typer

from attn_core._cli.output import show_table
from attn_core._dispatch import declarations, devices, discovery, images, resolution, settings, verdicts
from attn_core._dispatch.devices import Device
from attn_core.plugin import cli, stand_ins


def machine() -> dict[str, str]:
    device = devices.query(devices.default_device())
    facts = {"device": device.name or f"CPU ({platform.machine()})", "python": platform.python_version()}
    if device.capability:
        facts["driver"] = devices.driver_version()
    installed = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions() if each.name}
    return facts | {
        name: installed[name] for name in ("torch", "triton", "apache-tvm-ffi", "attn-core") if name in installed
    }


def _gpus(gpus: list[Device]) -> list[str]:
    if gpus:
        lines = [[str(i), gpu.name, gpu.arch, str(gpu.multiprocessors)] for i, gpu in enumerate(gpus)]
        show_table("GPUs", [["Index", "Name", "Architecture", "SMs"], *lines])
        return []
    cli.say("GPUs: none that PyTorch can use, so the reference serves.\n", "bold")
    if torch.version.cuda is None and devices.driver_cuda_version():
        return ["an NVIDIA driver is installed, but this PyTorch is built without CUDA; install a CUDA build of torch"]
    return []


def _plugins() -> list[str]:
    installed = discovery.registry().installed
    lines = [[each.name, each.distribution, "skipped" if each.problem else "loaded"] for each in installed]
    show_table("Plugins", [["Name", "Distribution", "State"], *(lines or [["none", "", ""]])])
    return [
        f"plugin {each.name} {each.problem}; upgrade, reinstall or remove {each.distribution}"
        for each in installed
        if each.problem
    ]


def _problem_of(check: Callable[..., object], *arguments: object) -> list[str]:
    try:
        check(*arguments)
    except (ValueError, images.ImageError) as error:
        return [str(error)]
    return []


def _built_images() -> list[str]:
    lines, problems = [], []
    for package in discovery.registry().packages_with_images:
        problems += (unreadable := _problem_of(images.images_of, package))
        if not (built := [] if unreadable else images.images_of(package)):
            lines.append([package, *(("unknown", "unreadable") if unreadable else ("none", "built without images"))])
        for image in built:
            problems += (damage := _problem_of(image.check_intact))
            lines.append([package, image.target, "damaged" if damage else "intact"])
    if lines:
        show_table("Images", [["Package", "Target", "State"], *lines])
    return problems


def _state(implementation: declarations.Implementation, device: Device) -> tuple[str, list[str]]:
    if refusals := implementation.supports.device_refusals(device):
        return refusals[0], []
    if (library := implementation.library) and (refusal := library.refusal(discovery.registry().versions)):
        if library.name not in discovery.registry().versions:
            return refusal, []
        return "has a problem", [f"{refusal}; install one of those, or remove it"]
    if resolution.is_left_out(implementation):
        return f"left out by {implementation.build_switch}=0", []
    if problems := resolution.installation_problems(implementation, device, pinned=False):
        return "has a problem", problems
    if problem := resolution.load_problem(implementation, device):
        return "has a problem", [problem]
    return "ready", []


def _backends(present: list[Device]) -> list[str]:
    lines, problems = [], []
    for implementation in (each for op in discovery.registry().ops for each in discovery.registry().ranked(op)):
        states = [_state(implementation, device) for device in present]
        lines.append([implementation.op, implementation.name, *(state for state, _ in states)])
        problems += [f"{implementation.name}: {problem}" for _, found in states for problem in found]
    show_table("Backends", [["Op", "Backend", *(f"On {device.arch}" for device in present)], *lines])
    return list(dict.fromkeys(problems))


def _engines() -> list[str]:
    lines, problems = [], []
    for entry in sorted(metadata.entry_points(group=stand_ins.ENGINES_GROUP), key=lambda entry: entry.name):
        engine = entry.load()
        version, is_on = engine.version(), engine.name in stand_ins.switched_on()
        if version is None:
            state, refusal = "not installed", f"{engine.name} is not installed; install it, or unset the switch"
        elif refusal := engine.refusal():
            state = "declined: it lacks a hook that we need"
        else:
            state = "on" if is_on else f"off; {stand_ins.SWITCH}={engine.name} turns it on"
            state += "" if version in engine.tried else " (not a version that we have tried, but it has the hooks)"
        lines.append([engine.name, version or "", state])
        problems += [f"{stand_ins.SWITCH} has {engine.name!r}, but {refusal}"] if is_on and refusal else []
    if lines:
        show_table("Engines", [["Name", "Version", "State"], *lines])
    return problems


def _settings_and_cache() -> list[str]:
    pinned = settings.pinned_backend()
    return [
        *stand_ins.switch_problems(),
        *_problem_of(settings.switch, "ATTN_AOT_ONLY"),
        *_problem_of(settings.switch, "ATTN_CHECK"),
        *(_problem_of(discovery.registry().named, pinned, "ATTN_BACKEND") if pinned else ()),
        *(each for path in sorted(verdicts.records_dir().glob("*.json")) for each in _problem_of(verdicts.read, path)),
    ]


def doctor() -> None:
    """List GPUs, plugins, images, backends and engines, and say how to mend what is wrong."""
    cli.say(", ".join(f"{name} {value}" for name, value in machine().items()) + "\n")
    gpus = [devices.query(torch.device("cuda", i)) for i in range(torch.cuda.device_count())]
    present = list(dict.fromkeys(gpus)) or [Device("cpu")]
    problems = [*_gpus(gpus), *_plugins(), *_built_images(), *_backends(present), *_engines(), *_settings_and_cache()]
    if not problems:
        cli.say("No problems found.", "green")
        return
    cli.say("Problems", "bold red")
    for problem in dict.fromkeys(problems):
        cli.say(f"- {problem}")
    raise typer.Exit(1)
