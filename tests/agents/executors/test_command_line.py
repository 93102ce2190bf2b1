"""Both executors, on real processes."""

import asyncio
import ensurepip
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import venv
import zipfile
from functools import partial
from pathlib import Path

import anyio
import pytest

from greenroom.agents.executors import (
    Alias,
    CodeBlock,
    FunctionWithRequirements,
    ImportFromModule,
    LocalCommandLineCodeExecutor,
    SandboxedCodeExecutor,
    with_requirements,
)
from greenroom.runtime import CancellationToken
from support.acting import until
from support.programs import need

# A grandchild in a session of its own, whose parent has exited. It holds a lock for as long as it lives.
DAEMON = """
import fcntl, os, time
if not os.fork():
    os.setsid()
    if not os.fork():
        lock = open("lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        open("ready", "w").close()
        time.sleep(100)
    os._exit(0)
while not os.path.exists("ready"):
    time.sleep(0.01)
print("started")
"""
FOREVER = DAEMON + "time.sleep(100)"


@pytest.fixture
def work(tmp_path):
    return tmp_path / "work"


@pytest.fixture
def sandbox(work):
    need(shutil.which("bwrap"), "bubblewrap")
    return partial(SandboxedCodeExecutor, work_dir=work)


@pytest.fixture(params=["local", "sandbox"])
def make(request, work):
    if request.param == "sandbox":
        return request.getfixturevalue("sandbox")
    return partial(LocalCommandLineCodeExecutor, work_dir=work)


async def run(executor, *blocks, token=None):
    blocks = [
        CodeBlock(*block) if isinstance(block, tuple) else CodeBlock(block, "python") for block in blocks
    ]
    result = await executor.execute_code_blocks(blocks, token or CancellationToken())
    return result.exit_code, result.output


def daemon_is_gone(work):
    with open(work / "lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


async def test_blocks_share_a_folder_and_stop_at_the_first_failure(make, work):
    blocks = [
        ("echo é > a", "bash"),
        ("print(open('a').read(), end='')", "Py"),
        ("echo o; echo e >&2; exit 3", "sh"),
    ]
    assert await run(make(), *blocks, "print('never')") == (3, "é\ne\no\n")
    assert os.listdir(work) == ["a"]


async def test_what_cannot_run_is_a_result(make, work):
    assert await run(make(), ("puts 1", "ruby")) == (1, "\nunknown language ruby")
    code, output = await run(make(env={"PATH": str(work)}), ("true", "bash"))
    assert (code, "bash" in output) == (127, True)
    assert "could not be saved" in (await run(make(), "print('\ud800')"))[1]
    assert "EOFError" in (await run(make(), "input()"))[1]


async def test_binary_and_huge_output_become_short_text(make):
    assert await run(make(), (r"printf 'a\377b'", "sh")) == (0, "a\ufffdb")
    code = "print('start' + 'x' * 20_000_000 + 'stop')"
    assert await run(make(max_output=10), code) == (0, "start\n[20000000 bytes left out]\nstop\n")


async def test_endless_output_ends_at_the_timeout(make):
    code, output = await run(make(timeout=0.3, max_output=100), ("yes", "sh"))
    assert (code, output.endswith("\nTimeout"), len(output) < 200) == (124, True, True)


async def test_the_hosts_secrets_are_passed_only_on_request(make, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "hidden")
    _, output = await run(make(env={"GIVEN": "yes"}), ("env", "sh"))
    assert "GIVEN=yes" in output
    assert "hidden" not in output


async def test_a_daemon_ends_with_its_block(make, work):
    assert await run(make(), DAEMON) == (0, "started\n")
    assert daemon_is_gone(work)


@pytest.mark.parametrize("how", ["token", "scope", "stop"])
async def test_stopping_kills_the_whole_tree(make, work, how):
    executor, token, results = make(), CancellationToken(), []

    async def keep_running():
        results.append(await run(executor, FOREVER, "open('next', 'w')", token=token))

    async with anyio.create_task_group() as group:
        group.start_soon(keep_running)
        await until((work / "ready").exists)
        assert not daemon_is_gone(work)
        if how == "stop":
            await executor.stop()
        else:
            (token if how == "token" else group.cancel_scope).cancel()
    assert [code for code, _ in results] == ([] if how == "scope" else [125])
    assert daemon_is_gone(work)
    assert sorted(os.listdir(work)) == ["lock", "ready"]


def test_a_timeout_kills_the_whole_tree_and_keeps_the_output(make, work):
    for seconds in 0.5, 3, 20:  # until the machine is fast enough to start the daemon in time
        if (result := asyncio.run(run(make(timeout=seconds), FOREVER))) != (124, "\nTimeout"):
            break
        (work / "ready").unlink(missing_ok=True)
    assert result == (124, "started\n\nTimeout")
    assert daemon_is_gone(work)


def test_a_cancelled_asyncio_task_kills_the_whole_tree(make, work):
    async def main():
        task = asyncio.create_task(run(make(), FOREVER))
        await until((work / "ready").exists)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert daemon_is_gone(work)

    asyncio.run(main())


@pytest.mark.slow
def test_the_code_does_not_outlive_a_killed_host(work):
    program = (
        "import asyncio, sys; from greenroom.agents.executors import *; from greenroom.runtime import *\n"
        "executor = LocalCommandLineCodeExecutor(work_dir=sys.argv[1])\n"
        "blocks = [CodeBlock(sys.argv[2], 'python')]\n"
        "asyncio.run(executor.execute_code_blocks(blocks, CancellationToken()))"
    )
    with subprocess.Popen([sys.executable, "-c", program, work, FOREVER]) as host:
        try:
            asyncio.run(until((work / "ready").exists))
            assert not daemon_is_gone(work)
        finally:
            host.kill()
    asyncio.run(until(lambda: daemon_is_gone(work)))


async def test_a_named_file_is_kept(make, work):
    code = "# filename: lib/tool.py\nprint('in tool')"
    assert await run(make(), code, ("python lib/tool.py", "sh")) == (0, "in tool\n" * 2)
    assert (work / "lib/tool.py").read_text() == code


@pytest.mark.parametrize("name", ["../out.py", "{outside}/out.py", "up/out.py", "link.py", "", "a\0b"])
async def test_a_filename_cannot_leave_the_folder(work, tmp_path, name):
    executor = LocalCommandLineCodeExecutor(work_dir=work)
    (work / "up").symlink_to(tmp_path)
    (work / "link.py").symlink_to(tmp_path / "out.py")
    code, output = await run(executor, f"# filename: {name.format(outside=tmp_path)}\nprint('ran')")
    assert (code, output.startswith("The code could not be saved")) == (1, True)
    assert os.listdir(tmp_path) == ["work"]


async def test_a_pipe_or_a_link_in_the_way_is_replaced(work, tmp_path):
    executor = LocalCommandLineCodeExecutor(work_dir=work, functions=[area])
    os.mkfifo(work / "pipe.py")
    (work / "functions.py").symlink_to(tmp_path / "out.py")
    assert await run(executor, "# filename: pipe.py\nprint(1)") == (0, "1\n")
    assert os.listdir(tmp_path) == ["work"]


async def test_a_temporary_folder_lasts_until_stop(make):
    async with make(work_dir=None, cleanup_temp_files=False) as executor:
        result = await executor.execute_code_blocks([CodeBlock("pass", "python")], CancellationToken())
        await executor.restart()
        assert Path(result.code_file).read_text() == "pass"
    assert not Path(result.code_file).parent.exists()


@with_requirements(
    global_imports=["os", Alias("json", "j"), ImportFromModule("math", ["floor", Alias("pi", "PI")])],
)
def area(radius: float) -> str:
    """The area of a circle."""
    return j.dumps(floor(PI * radius**2)) + os.linesep  # noqa: F821


async def test_functions_can_be_imported_and_described(make):
    text = FunctionWithRequirements.from_str("def twice(x): return 2 * x")
    executor = make(functions=[area, text], functions_module="kit")
    assert await run(executor, "from kit import *; print(twice(area(2)), end='')") == (0, "12\n12\n")
    assert executor.format_functions_for_prompt("$module_name\n$functions") == (
        'kit\ndef area(radius: float) -> str:\n    """The area of a circle."""\n    ...\n\n'
        "def twice(x):\n    ..."
    )


async def test_bad_functions_are_named(make):
    broken = FunctionWithRequirements.from_str("def f(): pass", global_imports=["no_such_module"])
    with pytest.raises(ValueError, match="No module named 'no_such_module'"):
        await run(make(functions=[broken]), "pass")
    for source in "def f(:", "import os", "def f(): pass\nf()":
        with pytest.raises(ValueError, match="source"):
            FunctionWithRequirements.from_str(source)


def test_packages_are_installed_in_the_virtual_environment(work, tmp_path, monkeypatch):
    builder = venv.EnvBuilder(symlinks=True)
    builder.create(work / "env")
    context = builder.ensure_directories(work / "env")
    # Running pip from its wheel is far quicker than installing it.
    wheels = Path(ensurepip.__file__).with_name("_bundled"), Path("/usr/share/python-wheels")
    pip = need(next((file for folder in wheels for file in folder.glob("pip-*.whl")), None), "python3-venv")
    (next(work.glob("env/lib/*/site-packages")) / "pip.pth").write_text(str(pip))
    with zipfile.ZipFile(wheel := tmp_path / "tiny-1-py3-none-any.whl", "w") as archive:
        archive.writestr("tiny.py", "ANSWER = 42")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    answer = FunctionWithRequirements.from_str("def answer(): return tiny.ANSWER", [str(wheel)], ["tiny"])
    options = {"work_dir": work, "functions": [answer], "virtual_env_context": context}
    block = ("python -c 'import functions; print(functions.answer())'", "sh")
    assert asyncio.run(run(LocalCommandLineCodeExecutor(**options), block)) == (0, "42\n")

    need(shutil.which("bwrap"), "bubblewrap")
    _, output = asyncio.run(run(SandboxedCodeExecutor(**options), block, ("touch env/new", "sh")))
    assert output.startswith("42\n")
    assert "Read-only" in output


async def test_the_sandbox_has_no_network(sandbox, work):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()}).close()"
        assert await run(LocalCommandLineCodeExecutor(work_dir=work), code) == (0, "")
        assert "ConnectionRefusedError" in (await run(sandbox(), code))[1]


async def test_the_sandbox_sees_and_changes_only_what_it_is_given(sandbox, tmp_path):
    private, shared = tmp_path / "private", tmp_path / "shared"
    for file in private, shared:
        file.write_text("text")
    executor = sandbox(read_only=[shared])
    code = f"""
import os, sys
print(os.path.exists({str(private)!r}), open({str(shared)!r}).read())
print([p for p in ['/', '/usr', '/dev', sys.prefix, {str(shared)!r}, '.', '/tmp'] if os.access(p, os.W_OK)])
"""
    assert await run(executor, code) == (0, "False text\n['.', '/tmp']\n")
    await run(executor, "open('../outside', 'w')")
    assert sorted(os.listdir(tmp_path)) == ["private", "shared", "work"]


async def test_the_sandbox_limits_memory(sandbox):
    executor = sandbox(memory_limit=200 * 2**20)
    assert await run(executor, "bytes(20 * 2**20)") == (0, "")
    assert "MemoryError" in (await run(executor, "bytes(400 * 2**20)"))[1]


async def test_without_bubblewrap_nothing_runs(work, monkeypatch):
    monkeypatch.setenv("PATH", str(work))
    code, output = await run(SandboxedCodeExecutor(work_dir=work), "open('ran', 'w')")
    assert (code, "install bubblewrap" in output, os.listdir(work)) == (127, True, [])


@pytest.mark.parametrize("bad", [{"timeout": 0}, {"functions_module": "../a"}, {"memory_limit": 512}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        SandboxedCodeExecutor(**bad)
