import pytest

from planner.cost.devices import DEVICES, parse_device
from planner.support.errors import InputError


def test_default_is_the_a100():
    device = parse_device(None)
    assert (device.name, device.flops_per_s(16), device.bytes_per_s) == ("a100", 312e12, 2039e9)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("3090", "rtx3090"),
        ("Tesla T4", "t4"),
        ("Tesla V100-SXM2-16GB", "v100-16gb"),
        ("Tesla V100-PCIE-32GB", "v100-pcie"),
        ("A100-PCIE-40GB", "a100-pcie-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA RTX A6000", "a6000"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA H20", "h20"),
        ("AMD Instinct MI300X", "mi300x"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro6000-server"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro6000-max-q"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000-ada"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb"),
        ("NVIDIA GeForce RTX 4060 Ti", "rtx4060ti"),
        ("RTX 4060 Ti 16GB", "rtx4060ti-16gb"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx4070ti-super"),
        ("H100+TF32", "h100+tf32"),
    ],
)
def test_names_as_people_spell_them(text, name):
    assert parse_device(text).name == name


@pytest.mark.parametrize("text", ["100TFLOPS,2039GB/s", "2,039 GB/s, 100 TFLOP/s", "1e14flops 2.039TB/s"])
def test_given_rates(text):
    device = parse_device(text)
    assert (device.flops_per_s(32), device.bytes_per_s) == pytest.approx((1e14, 2039e9))
    assert parse_device(device.name) == device


@pytest.mark.parametrize(
    "text",
    [
        "h1000",
        "rtx4090 48GB",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "",
        "100TFLOPS",
        "0TFLOPS,9GB/s",
        "-1TFLOPS,9GB/s",
        "1,5TFLOPS,9GB/s",
        "1e999flops,9GB/s",
    ],
)
def test_unreadable_device_shows_how_to_give_rates(text):
    with pytest.raises(InputError, match="100TFLOPS,900GB/s"):
        parse_device(text)


def test_every_name_finds_its_own_card():
    assert [parse_device(name).name for name in DEVICES] == list(DEVICES)


def test_tf32_needs_a_card_that_has_it():
    with pytest.raises(InputError, match="has no TF32"):
        parse_device("t4+tf32")
