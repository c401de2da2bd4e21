import json

import pytest

from planner.importing.locating import is_configuration, locate, read_source_json
from planner.importing.options import ImportOptions
from planner.importing.quantization import configured_quantization, why_unpacked
from planner.support.errors import InputError


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"num_hidden_layers": 10**6}, '"num_hidden_layers" is 1000000, which is past the limit of 1,000'),
        ({"vision_config": {"depths": [2, 5000]}}, '"vision_config.depths" is 5000, which is past the limit'),
        ({"num_labels": 1e9}, "past the limit of 1,000,000"),
        ({"hidden_size": 0}, '"hidden_size" is 0, but must be at least 1'),
        ({"text_config": {"vocab_size": -5}}, '"text_config.vocab_size" is -5'),
        ({"num_attention_heads": 8, "num_key_value_heads": 3}, "3, which does not divide 8 heads"),
    ],
)
def test_a_size_that_makes_no_sense_is_named_as_the_file_is_read(tmp_path, sizes, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes))
    with pytest.raises(InputError, match=f"config.json: .*{message}"):
        read_source_json(str(tmp_path / "config.json"))


@pytest.mark.parametrize("key", ["model_type", "peft_type", "_class_name", "architecture"])
def test_each_library_has_its_key_and_a_graph_is_none_of_them(key):
    assert (is_configuration({key: "x"}), is_configuration({key: "x", "values": {}})) == (True, False)


@pytest.mark.parametrize("file", ["adapter_config.json", "unet/config.json"])
def test_a_folder_may_hold_an_adapter_or_a_pipeline(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("{}")
    assert locate(str(tmp_path), ImportOptions()) == str(tmp_path / file)


def test_a_name_may_end_like_a_file_but_not_like_one_that_we_read():
    assert locate("openai/whisper-small.en", ImportOptions(batch=1)) == "openai/whisper-small.en"
    with pytest.raises(InputError, match="no such file"):
        locate("models/config.json", ImportOptions(batch=1))


@pytest.mark.parametrize(
    ("stated", "capability", "has_adapters", "stays_packed"),
    [
        ({"quant_method": "fp8"}, 8.9, True, True),
        ({"quant_method": "fp8"}, 8.6, True, False),
        ({"quant_method": "fp8"}, 9.0, False, False),
        ({"quant_method": "fp8", "dequantize": True}, 9.0, True, False),
        ({"quant_method": "fbgemm_fp8"}, 9.0, True, False),
        ({"quant_method": "mxfp4"}, 10.0, True, False),
        ({"quant_method": "auto-round", "bits": 4}, 9.0, True, False),
        ({"quant_method": "gptq", "bits": 4}, 7.5, True, True),
    ],
)
def test_weights_stay_packed_only_where_they_train_so(stated, capability, has_adapters, stays_packed):
    assert (why_unpacked(stated, capability, has_adapters) is None) == stays_packed


def test_a_quantization_that_makes_no_sense_is_named():
    with pytest.raises(InputError, match='"quantization_config" has a size'):
        configured_quantization({"quant_method": "fp8", "weight_block_size": 128})
