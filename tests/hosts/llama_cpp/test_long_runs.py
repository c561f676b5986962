"""An unbroken run, which llama.cpp's pre-tokenizers would overflow the stack on."""

import subprocess
import sys

import pytest

from safedecode._vocabulary.long_runs import cut_long_runs

# In a process of its own, since the failure is a SIGSEGV.
SCRIPT = r"""
import sys
from pathlib import Path
from safedecode._hosts.llama_cpp.tokenizer import GgufTokenizer, Weights

tokenizer = GgufTokenizer(Weights(Path(sys.argv[1]), vocabulary_only=True))
plain = ["ACGT", "acgt", "7", "!?", " ", "\n", " \t", "\n/"]
for unit in [*plain, "日本語の・", "é", "e\u0301", "😀", "!\x1c", "\u0378!", "٣"]:
    text = "Read:" + unit * (40_000 // len(unit)) + "<|im_end|>"
    tokens = tokenizer.encode(text)
    assert tokenizer.decode(tokens) == "<s>" + text, unit
    assert tokens[-1] in tokenizer.eos_ids, unit
"""


def write_vocabulary(path, pre_tokenizer):
    gguf = pytest.importorskip("gguf")
    names = ["<s>", "<|im_end|>", *gguf.vocab.bytes_to_unicode().values(), "Ġa"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(names)
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (len(names) - 2))
    writer.add_token_merges(["Ġ a"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


@pytest.mark.parametrize("pre_tokenizer", ["gpt-4o", "tekken", "deepseek-v3"])
def test_any_run_is_tokenised_whole(tmp_path, pre_tokenizer):
    pytest.importorskip("llama_cpp", reason="needs the llama extra")
    write_vocabulary(tmp_path / "words.gguf", pre_tokenizer)
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "words.gguf"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-500:]


@pytest.mark.parametrize("unit", ["A long text. ", "这里有很多古老的建筑，北京很大。", '{"a":[1,2]},', "3fa9c0"])
def test_other_text_is_not_cut_however_long(unit):
    assert cut_long_runs(unit * 10_000) == [unit * 10_000]
