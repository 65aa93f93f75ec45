"""The code in the README and the optimizers' docs runs, page by page, in a process of its own."""

import re

import pytest

from tests.keras_demon.support import BACKEND, ROOT, finish, start_cluster, start_python

BLOCK = re.compile(r"(?:<!-- test: (\w+) -->\n)?```python\n(.*?)```", re.DOTALL)
START = "import os, sys\nos.chdir(sys.argv[1])\nimport keras, keras_demon, numpy as np\n"
DATA = "x = np.linspace(-1, 1, 64, dtype='float32').reshape(32, 2)\ny = x[:, :1]\n"
MODEL = "model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])\n"
TWO_DEVICES = """import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
Mirrored = tf.distribute.MirroredStrategy
Mirrored.__init__.__defaults__ = (["CPU:0", "CPU:1"], None)
"""


def script(folder, pages, preamble="", kind=""):
    blocks = [block for page in pages for block in BLOCK.findall((ROOT / page).read_text())]
    chosen = [code for marker, code in blocks if marker == kind]
    assert chosen
    (folder / "page.py").write_text(START + preamble + "\n".join(chosen) + "\nprint('the end')")
    return folder / "page.py", folder


@pytest.mark.parametrize(
    ("pages", "preamble"),
    [
        (["README.md"], ""),
        (["docs/optimizers.md", "docs/schedules.md"], DATA + MODEL),
        (["docs/distribution.md"], TWO_DEVICES + DATA),
    ],
    ids=["readme", "optimizers", "distribution"],
)
def test_page(tmp_path, pages, preamble):
    assert "the end" in finish(start_python(*script(tmp_path, pages, preamble)))


def test_the_workers_example(tmp_path):
    outputs = finish(*start_cluster(*script(tmp_path, ["docs/distribution.md"], DATA, "workers")))
    assert outputs.count("the end") == 2


@pytest.mark.backend("jax")
def test_the_jax_example(tmp_path):
    arguments = script(tmp_path, ["docs/distribution.md"], DATA, BACKEND)
    assert "the end" in finish(start_python(*arguments, JAX_NUM_CPU_DEVICES="2"))
