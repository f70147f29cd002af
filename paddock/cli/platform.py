"""`paddock run`, `up`, `sign-in`, `slots` and `doctor`"""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated

import typer

from blocks.host.secret_files import ADMIN_KEY, PREFECT_LOGIN
from blocks.settings import Settings
from domain.chat.conversation import ChatRequest, Message
from domain.deployment.gpu_slots import Occupant, ShownHolder, SlotBoard
from domain.errors import PaddockError
from domain.submission.lifecycle import Status
from domain.submission.record import Info
from domain.submission.spec import Spec
from paddock.cli import display
from paddock.cli.options import MODEL_HELP, JsonFlag, SpecOption, connect, load_context, spec_fields
from paddock.cli.progress import reporter, watch
from paddock.cli.records import print_record
from paddock.client import Client
from paddock.local.launcher import AlreadyRunning, Platform, launch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREETING = ChatRequest(
    bot_name="Maren",
    memory="Maren keeps a lighthouse on a stormy coast. She is warm, practical and fond of tea.",
    prompt="A traveller knocks at the lighthouse door at dusk.",
    chat_history=(
        Message(sender="Maren", message="Come in out of the rain, and mind the last step."),
        Message(sender="user", message="Thank you! What is it like to live out here?"),
    ),
)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=DEFAULT_MODEL)
    ] = None,
    spec: SpecOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Deploy and evaluate MODEL end to end, print the results and a sample reply, then exit."""
    fields = {"model_repo": DEFAULT_MODEL} | spec_fields(spec, model)
    Spec.parse(fields)
    settings = Settings.load().model_copy(update={"port": 0, "url": None, "key": None})
    with ExitStack() as stack:
        platform = None
        with suppress(AlreadyRunning):  # Use the running platform, and leave it running.
            platform = stack.enter_context(_running(settings))
            display.notice(
                f"Prefect's UI is at {platform.prefect_url} while this runs. "
                f"Its password is in {settings.home / PREFECT_LOGIN}",
                "dim",
            )

        def settled(info: Info) -> bool:
            if platform:
                _supervise(platform)
            return info.settled

        client = Client(settings)
        name = client.submit(fields).submission_id
        display.notice(f"Following {name}.", "dim")
        record = watch(client, name, settled).record
        deployed = record.status is Status.DEPLOYED
        reply = client.chat(record.submission_id, GREETING).model_output if deployed else None

    if as_json:
        display.print_json(record.model_dump(mode="json") | {"reply": reply})
    else:
        print_record(record)
        if reply is not None:
            display.print_text(f"\nYou: {GREETING.chat_history[-1].message}")
            display.print_text(f"{GREETING.bot_name}: {reply}")
    run_failures = (run.failure for run in record.runs if run.failure)
    failure = record.failure or next(run_failures, None)
    if failure:
        raise PaddockError(str(failure))
    if not deployed:
        raise PaddockError(f"{record.submission_id} is {record.status} instead of deployed.")


def up(
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The API's port.", show_default="8400")
    ] = None,
) -> None:
    """Start the platform: the web console, the API and Prefect. Ctrl-C stops everything."""
    settings = Settings.load()
    if port is not None:
        settings = settings.model_copy(update={"port": port})
    with suppress(KeyboardInterrupt), _running(settings) as platform:
        link = Client(settings.model_copy(update={"url": None, "key": None})).sign_in_link()
        print(
            "Paddock is up.\n"
            f"  Console    {link}\n"
            f"  API        {platform.url} (reference: {platform.url}/docs)\n"
            f"  Prefect    {platform.prefect_url} (password: {settings.home / PREFECT_LOGIN})\n"
            f"  Admin key  {settings.home / ADMIN_KEY}\n"
            f"In another terminal: paddock submit {DEFAULT_MODEL}",
            flush=True,
        )
        while True:
            _supervise(platform)
            time.sleep(1)


def sign_in() -> None:
    """Print a single-use link that signs you in to the web console."""
    print(connect().sign_in_link())


def slots(as_json: JsonFlag = False) -> None:
    """Show which replicas and jobs are using or waiting for a compute slot."""
    board = SlotBoard(**connect().call("GET", "/slots"))
    if as_json:
        display.print_json(board)
        return
    rows: dict[tuple[str, int], tuple[object, ...]] = {}
    if not board.memory:  # When memory is the limit, most slots stay free and are not listed.
        for gpu_class, count in board.gpu_classes.items():
            for number in range(count):
                rows[gpu_class, number] = (gpu_class, number, "free", None, None)
    for holder in board.holders:
        slot = (holder.gpu_class, holder.number)
        rows[slot] = (*slot, _slot_state(holder), holder.purpose, " ".join(holder.submissions))
    waiting = [
        (each.gpu_class, None, "waiting", each.purpose, " ".join(each.submissions))
        for each in board.waiters
    ]
    asleep = [(None, None, "asleep", "a replica", name) for name in board.asleep]
    display.print_table(
        ("class", "slot", "state", "purpose", "submissions"), [*rows.values(), *waiting, *asleep]
    )
    if board.memory:
        used = sum(holder.memory for holder in board.holders)
        memory = f"{used / 1e9:.1f} of {board.memory / 1e9:.1f} GB of memory"
        print(f"\n{len(board.holders)} of {board.slots} slots and {memory} are in use.")


def doctor(as_json: JsonFlag = False) -> None:
    """Check everything that the platform depends on, and suggest fixes."""
    from paddock.doctor import run_checks

    findings = []
    for finding in run_checks(load_context()):
        findings.append(finding)
        if not as_json:
            mark = "[green]ok    [/]" if finding.ok else "[red]FAILED[/]"
            line = f"{finding.check}: {finding.detail} {finding.remedy}".rstrip()
            display.out.print(mark, display.plain(line), soft_wrap=True)
    if as_json:
        display.print_json(findings)
    failed = [finding.check for finding in findings if not finding.ok]
    if failed:
        raise PaddockError(f"Failed checks: {', '.join(failed)}.")


def _slot_state(holder: ShownHolder) -> str:
    if holder.occupant is Occupant.LOADING:
        return "loading"
    if holder.draining:
        return "draining"
    return "idle" if holder.users == 0 else "held"


def _supervise(platform: Platform) -> None:
    for name in platform.supervise():
        display.notice(f"The platform's {name} process died, and has been restarted.", "yellow")


@contextmanager
def _running(settings: Settings) -> Iterator[Platform]:
    """Run the platform. The first stop signal shuts it down, and later ones are ignored."""

    def set_handler(handler: Callable[..., None]) -> None:
        for number in _STOP_SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, handler)

    def ignore(*_: object) -> None:
        pass

    def interrupt(*_: object) -> None:
        set_handler(ignore)
        raise KeyboardInterrupt

    set_handler(interrupt)
    with ExitStack() as stack:
        with display.err.status("Checking the machine") as status:
            platform = stack.enter_context(launch(settings, reporter(status), display.notice))
        stack.callback(set_handler, ignore)  # A signal must not interrupt the shutdown.
        yield platform
