"""`paddock run`, `up`, `sign-in` and `slots`"""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated, Any

import typer

from blocks.host.secret_files import ADMIN_KEY, PREFECT_LOGIN
from blocks.settings import Settings
from domain.chat.conversation import ChatRequest, Message
from domain.deployment.gpu_slots import Occupant, SlotBoard
from domain.errors import PaddockError
from domain.submission.lifecycle import Status
from domain.submission.record import Info
from domain.submission.spec import Spec
from paddock.cli import display
from paddock.cli.options import MODEL_HELP, Json, SpecFile, connect, spec_fields
from paddock.cli.progress import watch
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
    spec: SpecFile = None,
    as_json: Json = False,
) -> None:
    """Start, take MODEL through every stage, print its record and a reply, and stop."""
    fields = {"model_repo": DEFAULT_MODEL} | spec_fields(spec, model)
    Spec.parse(fields)
    settings = Settings.load().model_copy(update={"port": 0, "url": None, "key": None})
    with ExitStack() as stack:
        platform, login = None, settings.home / PREFECT_LOGIN
        with suppress(AlreadyRunning):  # Then use that one, and leave it running.
            platform = stack.enter_context(_running(settings))
            where = f"{platform.prefect_url} while this runs. Its password is in {login}"
            display.say(f"Prefect's UI is at {where}", "dim")

        def settled(info: Info) -> bool:
            if platform:
                _keep_up(platform)
            return info.settled

        client = Client(settings)
        name = client.submit(fields).submission_id
        display.say(f"Following {name}.", "dim")
        record = watch(client, name, settled).record
        deployed = record.status is Status.DEPLOYED
        reply = client.chat(record.submission_id, GREETING).model_output if deployed else None

    if as_json:
        display.print_json(record.model_dump(mode="json") | {"reply": reply})
    else:
        display.print_record(record)
        if reply is not None:
            exchange = f"\nYou: {GREETING.chat_history[-1].message}\n{GREETING.bot_name}: {reply}"
            display.out.print(display.plain(exchange), soft_wrap=True)
    for failure in (record.failure, *(each.failure for each in record.runs)):
        if failure:
            raise PaddockError(str(failure))
    if not deployed:
        raise PaddockError(f"{record.submission_id} became {record.status} on the way.")


def up(
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The API's port.", show_default="8400")
    ] = None,
) -> None:
    """Run the platform: the console, the API, Prefect and its UI. Ctrl-C stops everything."""
    settings = Settings.load()
    if port is not None:
        settings = settings.model_copy(update={"port": port})
    with suppress(KeyboardInterrupt), _running(settings) as platform:
        link = Client(settings.model_copy(update={"url": None, "key": None})).sign_in_link()
        print(
            "Paddock is up.\n"
            f"  Console    {link}\n"
            f"  API        {platform.url} (its routes: {platform.url}/docs)\n"
            f"  Prefect    {platform.prefect_url} (its password: {settings.home / PREFECT_LOGIN})\n"
            f"  Admin key  {settings.home / ADMIN_KEY}\n"
            f"In another terminal: paddock submit {DEFAULT_MODEL}",
            flush=True,
        )
        while True:
            _keep_up(platform)
            time.sleep(1)


def sign_in() -> None:
    """Print a link that signs a browser in to the console, once."""
    print(connect().sign_in_link())


def slots(as_json: Json = False) -> None:
    """Show who holds each slot, and who waits for one."""
    board = SlotBoard(**connect().call("GET", "/slots"))
    if as_json:
        display.print_json(board)
        return
    rows: dict[tuple[str, int], tuple[object, ...]] = {
        (name, n): (name, n, "free", None, None)
        for name, count in board.gpu_classes.items()
        for n in range(0 if board.memory else count)  # Where memory is the limit, most stay free.
    }
    for holder in board.holders:
        state = "draining" if holder.draining else "idle" if holder.users == 0 else "held"
        state = "loading" if holder.occupant is Occupant.LOADING else state
        slot = (holder.gpu_class, holder.number)
        rows[slot] = (*slot, state, holder.purpose, " ".join(holder.submissions))
    waiting = [
        (each.gpu_class, None, "waiting", each.purpose, " ".join(each.submissions))
        for each in board.waiters
    ]
    asleep = [(None, None, "asleep", "a replica", name) for name in board.asleep]
    display.print_table(
        ("class", "slot", "state", "what", "for"), [*rows.values(), *waiting, *asleep]
    )
    if board.memory:
        used = sum(holder.memory for holder in board.holders)
        memory = f"{used / 1e9:.1f} of {board.memory / 1e9:.1f} GB of memory"
        print(f"\n{len(board.holders)} of {board.slots} slots and {memory} are in use.")


def _keep_up(platform: Platform) -> None:
    for name in platform.keep_up():
        display.say(f"The platform's {name} process died, and has been restarted.", "yellow")


@contextmanager
def _running(settings: Settings) -> Iterator[Platform]:
    """The first stop signal unwinds the stack, and no further one can cut the clean-up short."""

    def handle(handler: Any) -> None:
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, handler)

    def interrupt(*_: object) -> None:
        handle(lambda *_: None)
        raise KeyboardInterrupt

    handle(interrupt)
    with ExitStack() as stack:
        with display.err.status("Starting Prefect and the API"):
            platform = stack.enter_context(launch(settings))
        stack.callback(handle, lambda *_: None)
        yield platform
