import pytest
import torch

from flashcomm import Config, build_context
from ranks import shm


def test_config_reads_text_as_people_type_it(monkeypatch):
    for name, text in {
        "FC1": " ON\r",
        "FUSION": "0",
        "COMM_MODE": "AI_CPU",
        "ALIGN": " 16 ",
        "QUANTIZATION": "",
    }.items():
        monkeypatch.setenv(f"FLASHCOMM_{name}", text)
    assert Config.from_env() == Config(fc1="on", fusion="off", comm_mode="ai_cpu", align=16)
    assert Config(fc1=True, fusion=False) == Config(fc1="on", fusion="off")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("fc1", "maybe"),
        ("fusion", None),
        ("comm_mode", "x"),
        ("align", 0),
        ("align", 1.5),
        ("fc1_min_tokens", -1),
        ("quantization", "fp4"),
    ],
)
def test_config_names_a_wrong_value(monkeypatch, field, value):
    with pytest.raises(ValueError, match=f"^{field} is '{value}', but must be"):
        Config(**{field: value})
    monkeypatch.setenv(f"FLASHCOMM_{field.upper()}", str(value))
    with pytest.raises(ValueError, match=f"^FLASHCOMM_{field.upper()} is '{value}'"):
        Config.from_env()


def test_no_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        build_context(4)


@pytest.mark.on(shm(3))
def test_what_only_python_has(tp):
    ctx = build_context(38, config=Config(fc1="on", align=4))
    assert (ctx.group_name, ctx.shape, ctx.local_tokens) == (tp.name, (38,), 16)
    with pytest.raises(AttributeError):
        ctx.enabled = False
    for tokens in (2.5, "7", True, torch.ones(2)):
        with pytest.raises(TypeError, match="tokens"):
            build_context(tokens)
