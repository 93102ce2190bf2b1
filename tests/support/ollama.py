"""A real Ollama server on loopback, which speaks its own protocol, OpenAI's and Anthropic's."""

import hashlib
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from .programs import free_port, need

INSTALLED = Path(__file__).parents[2] / ".venv-programs" / "bin"

# Granite's chat format, in the template language that Ollama reads.
TEMPLATE = (
    "<|start_of_role|>system<|end_of_role|>{{ .System }}"
    "{{ if .Tools }}You can call these tools:\n<tools>\n{{ range .Tools }}{{ json . }}\n{{ end }}</tools>\n"
    "To call one, write:\n"
    '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>{{ end }}'
    "<|end_of_text|>\n"
    "{{ range .Messages }}"
    '{{ if eq .Role "tool" }}<|start_of_role|>user<|end_of_role|>\n'
    "<tool_response>\n{{ .Content }}\n</tool_response><|end_of_text|>\n"
    '{{ else if ne .Role "system" }}<|start_of_role|>{{ .Role }}<|end_of_role|>{{ .Content }}'
    "{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>\n"
    '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n</tool_call>{{ end }}{{ end }}'
    "<|end_of_text|>\n{{ end }}{{ end }}"
    "<|start_of_role|>assistant<|end_of_role|>"
)


@contextmanager
def ollama_server(gguf, folder):
    """Serves the file as "granite", and gives the server's address."""
    program = need(shutil.which("ollama", path=f"{INSTALLED}{os.pathsep}{os.environ['PATH']}"), "ollama")
    url = f"http://127.0.0.1:{free_port()}"
    with open(gguf, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    blobs = folder / "models" / "blobs"
    blobs.mkdir(parents=True)
    os.link(gguf, blobs / f"sha256-{digest}")
    environment = {"HOME": str(folder), "OLLAMA_MODELS": str(blobs.parent), "OLLAMA_HOST": url}
    environment |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_NOPRUNE": "1", "PATH": os.environ["PATH"]}
    with (
        open(folder / "ollama.log", "w") as log,
        subprocess.Popen(
            [program, "serve"], env=environment, stdout=log, stderr=log, process_group=0
        ) as server,
        httpx2.Client(base_url=url, trust_env=False, timeout=300) as http,
    ):
        try:
            while not _answers(http):
                assert server.poll() is None, (folder / "ollama.log").read_text()
                time.sleep(0.05)
            model = {"model": "granite", "files": {"model.gguf": f"sha256:{digest}"}, "template": TEMPLATE}
            parameters = {"num_thread": 1, "num_ctx": 1024, "temperature": 0}
            http.post(
                "/api/create", json={**model, "parameters": parameters, "stream": False}
            ).raise_for_status()
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # with the process that holds the model
            shutil.rmtree(blobs)


def _answers(http):
    with suppress(httpx2.TransportError):
        return http.get("/api/version").is_success
    return False
