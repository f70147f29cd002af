import pytest


@pytest.fixture(autouse=True)
def short_calibration(monkeypatch):
    monkeypatch.setattr("gpu.quantize.calibration.CALIBRATION_ROWS", 2)
