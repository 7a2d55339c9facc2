import subprocess
import sys

from tests.support.programs import ROOT


def test_generated_stubs_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/generate_stubs.py", tmp_path], check=True)

    def stubs(root):
        return {path.name: path.read_text() for path in root.glob("octavo_core/pb/*_pb2*.py*")}

    assert stubs(tmp_path), "nothing was generated"
    assert stubs(ROOT) == stubs(tmp_path), "run `make stubs`"
