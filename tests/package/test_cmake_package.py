import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_separate_project_finds_the_package_and_trains(tmp_path):
    run("cmake", "--install", ROOT / "build/release", "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved à part")
    build = tmp_path / "build"
    run("cmake", ROOT / "examples/minimal", "-B", build, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)

    for ranks, expected in (("2", "100"), ("3", "200")):
        output = run(prefix / "bin/shardkit", "run", "-n", ranks, build / "train", cwd=tmp_path)
        _, step, _, loss = output.split()
        assert step == expected
    assert float(loss) < 1e-3

    # The compiler has listed the headers that shardkit.h needs, and no other is installed.
    needed = run("ninja", "-C", build, "-t", "deps").splitlines()
    ours = {Path(line.strip()) for line in needed if str(prefix) in line}
    assert ours == set(prefix.glob("include/**/*.h"))
