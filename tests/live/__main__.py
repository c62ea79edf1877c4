"""Real, paid calls, by `make test-live`. The report goes to stdout, and all else to stderr.

Each provider whose key is set is tried. ENDSTOP_LIVE_MODELS, a list with commas, names other models.
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from endstop import AgentConfig, Client, ConfigError
from endstop.server import LocalServer
from tests.live.checks import CHECKS
from tests.live.report import Verdict, report, verdict_of

KEYS = {"claude-sonnet-5-5": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), "gpt-6-luna": ("OPENAI_API_KEY",)}
NO_MODEL = "Set ANTHROPIC_API_KEY or OPENAI_API_KEY, or name models in ENDSTOP_LIVE_MODELS."
KEPT = ("_API_KEY", "_BASE_URL", "ENDSTOP_TEMPORAL_BIN", "ENDSTOP_CACHE")


def chosen_models() -> list[str]:
    named = [name.strip() for name in os.environ.get("ENDSTOP_LIVE_MODELS", "").split(",") if name.strip()]
    return list(dict.fromkeys(named)) or [model for model, keys in KEYS.items() if any(map(os.environ.get, keys))]


def isolate(folder: Path) -> None:
    """The user's own server, database, store and traces get none of these runs."""
    for name in list(os.environ):
        if name.startswith(("TEMPORAL_", "OTEL_")) or (name.startswith("ENDSTOP_") and not name.endswith(KEPT)):
            del os.environ[name]
    (profiles := folder / "temporal.toml").touch()
    os.environ.update(TEMPORAL_CONFIG_FILE=str(profiles), ENDSTOP_HOME=str(folder))


async def check_all(models: list[str], folder: Path) -> list[Verdict]:
    verdicts = []
    await (server := LocalServer(folder / "temporal", ui_port=0)).start()
    try:
        for model in models:
            for check in CHECKS:
                # On a queue of its own, a run that is left behind finds no worker, and so spends no more.
                queue, store = f"live-{len(verdicts)}", str(folder / "artifacts")
                client = await Client.connect(server.address, task_queue=queue, artifacts=store)
                verdicts.append(verdict := await verdict_of(check, client, model))
                print(f"{model}, {verdict.check}: {verdict.word}. {verdict.private}".rstrip(), file=sys.stderr)
    finally:
        await server.kill()
    return verdicts


def main() -> int:
    try:
        if not (models := chosen_models()):
            raise ConfigError(NO_MODEL)
        for model in models:  # A mistyped name is found before anything is spent.
            AgentConfig(name="live", model=model)
    except ConfigError as error:
        print(error, file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        isolate(Path(folder))
        verdicts = asyncio.run(check_all(models, Path(folder)))
    print("\nThe lines above may quote a provider. The report below is safe to send.\n", file=sys.stderr)
    print("\n".join(report(verdicts)))
    return int(any(each.word == "FAILED" for each in verdicts))


if __name__ == "__main__":
    sys.exit(main())
