import os

import pytest


@pytest.fixture(autouse=True)
def in_a_folder_without_syncs(tmp_path, monkeypatch):
    """Every test starts in an empty folder. Waiting for the disk would be most of its time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
