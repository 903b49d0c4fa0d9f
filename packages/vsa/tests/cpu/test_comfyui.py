import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parents[1]


@pytest.mark.skipif("COMFYUI" not in os.environ, reason="ComfyUI is not on PyPI; set COMFYUI to a checkout")
def test_in_comfyui():
    assert "passed" in subprocess.check_output(
        [sys.executable, HERE / "comfyui_checks.py", os.environ["COMFYUI"]], text=True
    )


def test_the_folder_offers_a_node_that_checks_its_settings():
    (node,) = runpy.run_path(str(HERE.parent / "comfyui/attn-kernels/__init__.py"))["NODE_CLASS_MAPPINGS"].values()
    for settings in ({"max_error": 2}, {"density": 20}, {"dense_steps": 3}, {"dense_layers": -1}):
        with pytest.raises(ValueError, match=f"{next(iter(settings))} is"):
            node().patch(None, **settings)
