"""Kills, full disks, crowds and strangers' builds: what is on disk stays whole, and ours."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time

import pytest

from support.fixtures import BUILD, SEQUENCE, TARGET, TOKENS, copy_of_build
from workbench.app.main import main
from workbench.compiler import compile_model
from workbench.compiler.export import EXPORTS, export
from workbench.core import WorkbenchError, load, load_target
from workbench.core.image import write_index
from workbench.manifest import load_entries

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and limits")
WORKBENCH = (sys.executable, "-m", "workbench.app")
SAVE_FOREVER = """
import itertools, os, sys
from workbench.core import load
builds = [load(name) for name in sys.argv[2:]]
for _ in sys.stdin:
    builds.reverse()
    if (child := os.fork()) == 0:
        builds[-1].save(sys.argv[1])
        print(os.getpid(), flush=True)
        for build in itertools.cycle(builds):
            build.save(sys.argv[1])
    os.waitpid(child, 0)
    print("ended", flush=True)
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def started(*words, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(words, text=True, **pipes, **options)


def test_a_kill_at_any_point_leaves_a_whole_build(tmp_path):
    other, folder = compile_model(SEQUENCE).save(tmp_path / "other"), tmp_path / "out/build"
    load(BUILD).save(folder)
    whole, seen, rng = [contents(BUILD), contents(other)], set(), random.Random(0)
    with started(sys.executable, "-c", SAVE_FOREVER, folder, BUILD, other) as saver:
        for _ in range(40):
            print(file=saver.stdin, flush=True)
            child = int(saver.stdout.readline())
            time.sleep(rng.uniform(0, 0.04))
            os.kill(child, signal.SIGKILL)
            saver.stdout.readline()
            seen.add(whole.index(contents(folder)))
    assert seen == {0, 1}
    load(BUILD).save(folder)
    assert os.listdir(folder.parent) == ["build"]  # noqa: PTH208


@pytest.mark.parametrize(
    "words",
    [("compile", SEQUENCE), ("export", BUILD, "--to", "plena")],
    ids=["compile", "export"],
)
def test_a_full_disk_leaves_the_old_output(words, tmp_path):
    folder = tmp_path / "out"
    assert main([*map(str, words), "-o", str(folder)]) == 0
    before = contents(folder)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))

    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    process = started(*WORKBENCH, *words, "-o", folder, preexec_fn=limit, env=variables)
    message = process.communicate()[1].splitlines()[-1]
    assert (process.returncode, message) == (2, f"error: cannot write {folder}: file too large")
    assert contents(folder) == before
    assert list(tmp_path.iterdir()) == [folder]


def test_eight_at_once_leave_one_whole_build(tmp_path):
    targets = ("h200", "h100", "a100", "plena", "v80", "adreno", "custom-a7", "nexys-video")
    whole = [contents(compile_model(SEQUENCE, name).save(tmp_path / name)) for name in targets]
    folder = tmp_path / "out/build"
    script = "import sys; from workbench.core import load; b = load(sys.argv[1]); input()\n"
    script += "for _ in range(25): b.save(sys.argv[2])"
    crowd = [started(sys.executable, "-c", script, tmp_path / name, folder) for name in targets]
    for each in crowd:
        print(file=each.stdin, flush=True)
    assert [each.communicate()[1] for each in crowd] == [""] * 8
    assert contents(folder) in whole
    assert list(folder.parent.iterdir()) == [folder]


def test_ctrl_c_exits_130_with_no_traceback(tmp_path):
    os.mkfifo(pipe := tmp_path / "board.toml")

    def heed_interrupts():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    words = ("compile", SEQUENCE, "--target", pipe, "-o", tmp_path / "build")
    process = started(*WORKBENCH, *words, preexec_fn=heed_interrupts)
    with pipe.open("w"):  # Opens once the compile is waiting for its target.
        process.send_signal(signal.SIGINT)
        data, messages = process.communicate()
    assert (process.returncode, data) == (130, "")
    assert "Traceback" not in messages
    assert list(tmp_path.iterdir()) == [pipe]


def test_offline_with_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Not even root can make a folder inside a file.
    monkeypatch.setenv("HOME", str(tmp_path / "file/home"))
    for name in ("WORKBENCH_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    reached = []
    monkeypatch.setattr("socket.socket.connect", lambda _, address: reached.append(address))
    assert compile_model(load(BUILD), context=16).params == load(BUILD).params
    assert not reached


def first_tokens(folder):
    from workbench.simulator.run import Machine, generate

    return list(generate(Machine(folder), TOKENS["prompt"], 1))


@pytest.mark.parametrize("name", ["result.json", "hbm.bin", "image.json", "tokenizer.json"])
@pytest.mark.parametrize("make", [lambda path: path.symlink_to(BUILD / path.name), os.mkfifo])
def test_a_link_or_a_pipe_in_a_build_is_not_opened(name, make, tmp_path):
    folder = copy_of_build(tmp_path)
    (folder / name).unlink(missing_ok=True)
    make(folder / name)
    with pytest.raises(WorkbenchError, match=name):
        first_tokens(folder)
    with pytest.raises(WorkbenchError, match=name):
        load(folder).save(tmp_path / "copy")


def test_a_link_in_a_plena_folder_is_not_followed(tmp_path, capsys):
    (tmp_path / "secret").write_text('{"secret": 0}')
    (tmp_path / "hbm_addrs.json").symlink_to("secret")
    assert main(["regions", str(tmp_path)]) == 2
    assert "not a plain file" in capsys.readouterr().err


@pytest.mark.parametrize(
    "op",
    [
        *("aten.from_file.default", "aten.save.default", "os.system", "aten.__class__.__init__"),
        *("aten._reshape_alias.default", "aten.max_pool2d_with_indices_backward.default"),
    ],
)
def test_a_build_runs_only_checked_ops(op, tmp_path):
    folder = copy_of_build(tmp_path)
    result = json.loads((folder / "result.json").read_text())
    result["kernels"][0]["steps"][0]["op"] = op
    (folder / "result.json").write_text(json.dumps(result))
    with pytest.raises(WorkbenchError, match="cannot be run"):
        first_tokens(folder)


def test_names_in_a_build_never_become_paths(tmp_path):
    from workbench.simulator.run import Machine, generate
    from workbench.simulator.run.dump import dumping

    folder, out = copy_of_build(tmp_path), tmp_path / "a/b"
    text = (folder / "result.json").read_text()
    for name in ("tiny-llama", "lm_head", "model.layers"):
        text = text.replace(f'"{name}', f'"../../{name}')
    (folder / "result.json").write_text(text)
    write_index(load(folder), folder)
    for kind in EXPORTS:
        export(folder, kind, out / kind)
    with dumping(machine := Machine(folder), ["*"], out / "dump"):
        list(generate(machine, TOKENS["prompt"], 1))
    assert {path.name for path in out.iterdir()} == {*EXPORTS, "dump"}
    assert {*tmp_path.iterdir(), *out.parent.iterdir()} == {folder, out.parent, out}


def test_json_is_utf8_in_an_ascii_locale(tmp_path):
    path = tmp_path / "board.toml"
    path.write_text(TARGET.read_text().replace("fixture-board", "Zoë"), encoding="utf-8")
    variables = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = (*WORKBENCH, "targets", path, "--format", "json")
    assert json.loads(subprocess.check_output(words, env=variables))["name"] == "Zoë"


@pytest.mark.parametrize("read", [load_target, compile_model, load_entries])
@pytest.mark.parametrize(("line", "cause"), [('a =\u00a0"b"', "no-break"), ("a = “b”", "curly")])
def test_a_look_alike_character_is_named(read, line, cause, tmp_path):
    (path := tmp_path / "pasted.toml").write_text(f"# Pasted\n{line}\n", encoding="utf-8")
    with pytest.raises(WorkbenchError, match=f"line 2.*{cause}"):
        read(path)


def test_an_op_is_found_in_any_letter_case(tmp_path):
    (path := tmp_path / "steps.toml").write_text(SEQUENCE.read_text().replace('"gemm"', '"GEMM"'))
    assert compile_model(path).kernels == compile_model(SEQUENCE).kernels
