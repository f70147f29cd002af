"""A chat with the model `arena`, in which the test writes the replies."""

from domain.arena.keeps.turn import Offer
from domain.chat.formatter import Formatter
from domain.chat.turns import from_turns
from services.arena.chat.tracking import Chatter, Tracker


class TrackedChat:
    """Sends histories, and answers them with the given texts. Each text names its own author."""

    def __init__(self, ledger):
        self.ledger = ledger

    def begin(self, history, **chatter):
        tracker = Tracker(self.ledger, Chatter("ada", **chatter), from_turns(history))
        self.author = tracker.follow()
        return tracker

    def send(self, history, *texts, stopped=False, **chatter):
        self.finish(self.begin(history, **chatter), *texts, stopped=stopped)

    def finish(self, tracker, *texts, stopped=False):
        tracker.record(
            [
                Offer(submission_id=text, pool="p", text=text, choice=index, stopped=stopped)
                for index, text in enumerate(texts)
            ]
        )

    def outcomes(self):
        return sorted((row[0], row[2], bool(row[3])) for row in self.ledger.keeps.outcomes())

    def conversations(self):
        return len({row[4] for row in self.ledger.keeps.outcomes()})

    def pairs(self):
        turns = self.ledger.keeps.compared()
        return [pair for turn in turns for pair in turn.preferences(Formatter())]
