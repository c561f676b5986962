"""Which GGUF a name stands for."""

import pytest

from safedecode import SafeDecodeError
from safedecode._api.gguf_files import find_gguf

COMPANIONS = ["imatrix.gguf", "mmproj-Q8_0.gguf", "dflash-m-Q4_K_M.gguf", "eagle3-m-Q8_0.gguf", "mtp-m-Q4_K_M.gguf"]


@pytest.mark.parametrize(
    ("models", "tag", "chosen"),
    [
        (["x-F16.gguf", "x-Q8_0.gguf", "x-MTP-Q4_K_M.gguf"], "", "x-MTP-Q4_K_M.gguf"),
        (["x-F16.gguf", "x-Q8_0.gguf"], "", "x-Q8_0.gguf"),
        (["x-Q5_K_M.gguf", "x-Q6_K.gguf"], "", "x-Q5_K_M.gguf"),
        (["x-BF16.gguf", "x-F16.gguf"], ":f16", "x-F16.gguf"),
        (["x-Q8_0.gguf"], ":Q8_0", "x-Q8_0.gguf"),
        (["x-Q8_0.gguf", "x-imatrix-Q8_0.gguf"], "/x-imatrix-Q8_0.gguf", "x-imatrix-Q8_0.gguf"),
    ],
)
def test_a_repository_gives_the_file_that_llama_cpp_takes(monkeypatch, models, tag, chosen):
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda _: [*COMPANIONS, *models])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file: file)
    assert find_gguf(f"org/name{tag}").name == chosen


def test_a_folder_gives_its_model_and_not_what_goes_with_it(tmp_path):
    for name in [*COMPANIONS, "x-Q6_K.gguf"]:
        (tmp_path / name).touch()
    assert find_gguf(str(tmp_path)) == tmp_path / "x-Q6_K.gguf"


def test_a_cached_file_is_found_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--org--name"
    earlier, latest = (repository / "snapshots" / (digit * 40) for digit in "12")
    for file in (earlier / "x-Q6_K.gguf", latest / "README.md", repository / "refs" / "main"):
        file.parent.mkdir(parents=True)
        file.write_text(latest.name)
    assert find_gguf("org/name") == find_gguf("org/name:Q6_K") == earlier / "x-Q6_K.gguf"
    with pytest.raises(SafeDecodeError, match=r"which holds x-Q6_K\.gguf"):
        find_gguf("org/name:Q8_0")
    with pytest.raises(SafeDecodeError, match="none of them is in the cache"):
        find_gguf("org/other:Q8_0")
