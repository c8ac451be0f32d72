import json
import shutil

import msgspec
import pytest

from support.reference import reference
from workbench.core import Layout, WeightForm, WorkbenchError, load, load_target, parse_format
from workbench.core.layout import extent
from workbench.core.plena import is_plena_folder, load_plena, weight_manifest


def copy_of(case, tmp_path):
    return shutil.copytree(
        reference(f"plena/{case}"), tmp_path / case, copy_function=shutil.copyfile
    )


def written(folder, **files):
    for name, data in files.items():
        (folder / f"{name}.json").write_text(data if isinstance(data, str) else json.dumps(data))
    return folder


@pytest.mark.parametrize("case", ["decoder", "vision", "damaged"])
@pytest.mark.parametrize("suffix", ["", "_without_sizes"])
def test_manifest_equals_plenas_own(case, suffix, tmp_path):
    folder = copy_of(case, tmp_path)
    if suffix:
        (folder / "hbm_sizes.json").unlink()
    result = load_plena(folder)
    ours = json.loads(msgspec.json.encode(weight_manifest(result, "custom-a7")))
    assert ours == json.loads((folder / f"expected_manifest{suffix}.json").read_text())
    assert any("estimated" in each for each in result.warnings) == (
        case == "damaged" or bool(suffix)
    )


@pytest.mark.parametrize("case", ["decoder", "vision"])
def test_the_plena_target_gives_plenas_sizes(case):
    folder, target = reference(f"plena/{case}"), load_target("plena")
    sizes = json.loads((folder / "hbm_sizes.json").read_text())
    layout = Layout(tile=target.layout.weight_tile)
    form = WeightForm(parse_format(target.formats.weight), layout, target.memory.row_bytes)
    for name, entry in json.loads((folder / "tensor_layouts.json").read_text()).items():
        assert extent(tuple(entry["storage_shape"]), form).size == sizes[name]


def test_whatever_is_dropped_cut_or_estimated_is_named(tmp_path):
    addresses = {"X": 0, "W_a": 64, "W_twin": 96, "W_b": 96, "NONE": None, "LAST": 200}
    written(tmp_path, hbm_addrs=addresses, hbm_sizes={"X": 100, "W_b": 8, "W_stray": 4})
    result = load_plena(tmp_path)
    assert result.hbm_sizes == {"X": 64, "W_a": 32, "W_b": 8}
    named = {warning.partition(":")[0] for warning in result.warnings}
    assert named >= {"X", "W_a", "W_twin", "NONE", "LAST", "W_stray"}
    assert "tensor_layouts.json is missing" in named


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"X": 0, "W_q', "cut off"),
        ("[]", "not an object"),
        ('{"X": -1}', "'X'"),
        ('{"X": 1.5}', "'X'"),
        ('{"X": 0, "X": 8}', "twice"),
    ],
)
def test_a_damaged_file_is_named(text, cause, tmp_path):
    with pytest.raises(WorkbenchError, match=f"hbm_addrs.json.*{cause}"):
        load_plena(written(tmp_path, hbm_addrs=text))


def test_a_folder_without_addresses_is_recognised_and_refused(tmp_path):
    assert not is_plena_folder(tmp_path)
    assert is_plena_folder(written(tmp_path, hbm_sizes={}))
    with pytest.raises(WorkbenchError, match=r"has no hbm_addrs\.json"):
        load_plena(tmp_path)


def test_files_from_windows_read_alike_and_the_result_saves(tmp_path):
    folder = copy_of("damaged", tmp_path)
    clean = load_plena(folder)
    for path in folder.iterdir():
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert load_plena(folder) == clean == load(clean.save(tmp_path / "build"))
