"""The classifier that the settings name, and bringing old scores up to date."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from blocks.hub import Hub
from domain.friendliness import method
from domain.lifecycle import Status
from domain.source import Access
from domain.submission import ADMIN
from domain.values import Value
from flows import actions
from flows.world import World
from gpu import head

if TYPE_CHECKING:
    from gpu.classifier import Classifier


class Chosen(NamedTuple):
    """A classifier, pinned. Only `load` needs torch."""

    version: str
    revisions: dict[str, str]  # of each repo that it needs
    unsafe_labels: Sequence[str]  # none for the built-in one

    @classmethod
    def of(cls, hub: Hub, repo: str | None, labels: Sequence[str]) -> "Chosen":
        if repo is None:
            return cls(head.VERSION, {each.repo: each.revision for each in head.READERS}, ())
        source = hub.resolve(repo, None, Access(admin=True))
        content = source.key.partition("-")[2][:12]  # A commit to its README changes nothing.
        return cls(f"{repo}@{content}:{'+'.join(sorted(labels))}", {repo: source.revision}, labels)

    def load(self, hub: Hub, report: Callable[[str], None]) -> "Classifier":
        from gpu.classifier import BuiltIn, FromHub

        folders = [hub.whole(repo, report, commit) for repo, commit in self.revisions.items()]
        return FromHub(folders[0], self.unsafe_labels) if self.unsafe_labels else BuiltIn(folders)


class Rescoring(Value):
    method: str
    started: tuple[str, ...]
    left: tuple[str, ...]  # They need new replies, and are not deployed.


def classifier_of(world: World) -> Chosen:
    return Chosen.of(world.hub, world.settings.classifier_repo, world.settings.classifier_labels)


def rescore(world: World) -> Rescoring:
    """With the same probes, the stored replies are read again, and no replica is needed."""
    probes = world.ledger.scoring.probe_set().version
    wanted, started, left = method(probes, classifier_of(world).version), [], []
    world.ledger.scoring.use_method(wanted)
    for each in world.ledger.submissions.visible_to(ADMIN):
        if each.score is None or each.score.method == wanted or each.status is Status.PENDING:
            continue
        if each.status is Status.DEPLOYED or each.score.probe_set == probes:
            actions.start_again(world, each, ["score"])
            started.append(each.id)
        else:
            left.append(each.id)
    return Rescoring(method=wanted, started=tuple(started), left=tuple(left))
