import json

import pytest

from fastnmm._cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, and returns its figures.

    `run.warnings` is then what it wrote to standard error. `run.fails` returns a failure's one line of error.
    """
    monkeypatch.chdir(tmp_path)

    def succeeds(line):
        assert main([*line.split(), "--json"]) == 0, capsys.readouterr().err
        assert not list(tmp_path.glob(".*"))
        printed = capsys.readouterr()
        succeeds.warnings = printed.err
        return json.loads(printed.out)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def fails(line):
        before = contents()
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        printed = capsys.readouterr()
        assert status
        assert (printed.out, printed.err.count("\n"), contents()) == ("", 1, before)
        return printed.err

    succeeds.fails = fails
    return succeeds
