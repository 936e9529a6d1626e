"""One process's use of channels: the calls that `Channel` makes, and a witness of them.

The value of a message is the number of its letter. That of a reply is the number that it answers.
"""

import copy

import msgspec

from trio_replica._core import effects
from trio_replica._services.pacing import has_room, send_to_leader
from trio_replica._wire import messages as wire
from trio_replica._wire.codec import decode

from .record import require, without_padding

_PACED = wire.Post | wire.Delivery | wire.Credit | wire.Part


def _value(number, padding=0):
    return msgspec.Raw(msgspec.json.encode(f"{number}" + "~" * padding))


def _number(value):
    return int(msgspec.json.decode(value).rstrip("~"))


class Talker:
    def __init__(self, talk, rules, record):
        self.talk = talk
        self.asked = None  # The number of the letter whose `ask` is waiting.
        self._rules = rules
        self._mailbox = rules.services.mailbox
        self._record = record
        self._unsent = [n for n, letter in enumerate(talk.letters) if letter.sender == record.rank]
        self._question = None
        self._to_answer = []
        self._awaited = []
        # For each connection: the size of each line that the peer may not have read, and the pings.
        self._in_flight = {}
        self._has_left = False
        record.got = ()

    # What the body can do

    @property
    def channels(self):
        return sorted({letter.channel for letter in self.talk.letters})

    @property
    def next_letter(self):
        return self.talk.letters[self._unsent[0]] if self._unsent and self.asked is None else None

    @property
    def has_sent_all(self):
        return not self._unsent

    @property
    def owes_a_reply(self):
        return bool(self._to_answer)

    def _has_room(self, channel, to):
        return has_room(self._rules) and self._mailbox.has_room(channel, to)

    def can_send(self):
        return bool(letter := self.next_letter) and self._has_room(letter.channel, letter.to)

    def can_reply(self):
        return self.owes_a_reply and self._has_room(None, [self._to_answer[0][0]])

    def choices(self):
        """For each thing that it can do now: a story, and a method with its arguments."""
        if self.can_send():
            verb = "asks" if self.next_letter.asks else "sends to"
            yield f"{verb} {self.next_letter.to}", ("send",)
        for channel in self.channels if self._record.rank not in self.talk.deaf else ():
            if self._mailbox.has_unread(channel):
                yield f"receives on {channel!r}", ("receive", channel)
        if self.can_reply():
            yield "replies", ("reply",)
        if self.asked is not None and self.talk.cancels:
            yield "cancels its ask()", ("stop_asking",)

    # Doing it

    def send(self, now):
        letter, number = self.next_letter, self._unsent.pop(0)
        self._record.sent += ((number, len(self._record.calls)),)
        if letter.asks:
            self.asked = number
            self._question = self._mailbox.open_question(list(letter.to))
        value, ask = _value(number, letter.padding), self._question.number if letter.asks else 0
        self._mailbox.post(self._rules, letter.channel, list(letter.to), value, ask, now)

    def receive(self, now, channel):
        delivery, credit = self._mailbox.take(channel)
        number = _number(delivery.value)
        self._record.taken = tuple(sorted((*self._record.taken, number)))
        if delivery.ask:
            self._to_answer.append((delivery.sender, delivery.ask, number))
        if credit:
            send_to_leader(self._rules, credit, now)

    def reply(self, now):
        asker, ask, number = self._to_answer.pop(0)
        self._record.replied = tuple(sorted((*self._record.replied, number)))
        self._mailbox.post(self._rules, None, [asker], _value(number), ask, now)

    def stop_asking(self, now=None):
        self._mailbox.close_question(self._question)
        self.asked = self._question = None

    # The witness

    def reads(self, peer, message):
        lines = self._in_flight.get(peer, [])
        if isinstance(message, wire.Pong) and (ping := wire.Ping(message.token)) in lines:
            del lines[: lines.index(ping) + 1]

    def looks_at(self, new_effects):
        for effect in new_effects:
            if isinstance(effect, effects.Send):
                self._sends(effect.peer, effect.line)
            elif isinstance(effect, effects.Close):
                self._in_flight.pop(effect.peer, None)
        if self._record.own_cause == "raised" and self._record.rank and self._rules.links:
            require(self._has_left, "the news of a failure waits for no message")
        self._check_wakes(new_effects)
        self._look_in_the_inboxes()
        if self._question and not self._question.unanswered:
            replies = {rank: _number(value) for rank, value in self._question.replies.items()}
            expected = dict.fromkeys(self.talk.letters[self.asked].to, self.asked)
            require(replies == expected, "an ask returns its own replies")
            self.stop_asking()
        self._awaited = [key for key, holds in self._conditions().items() if not holds]

    def _sends(self, peer, line):
        message = decode(without_padding(line))
        if isinstance(message, wire.Leave):
            self._has_left = True
        elif isinstance(message, wire.Ping):
            self._in_flight.setdefault(peer, []).append(message)
        # A worker's leaving may finish the replica, so it first sends the rest of its message.
        elif isinstance(message, _PACED) and not (self._record.rank and self._is_leaving()):
            lines = self._in_flight.setdefault(peer, [])
            ahead = sum(size for size in lines if isinstance(size, int))
            fits = ahead < self.talk.window and len(line) <= self.talk.part * 4 / 3 + 32
            require(fits, "a connection holds one window of messages, and one part more")
            lines.append(len(line))

    def _is_leaving(self):
        return self._record.own_cause == "left"

    def _conditions(self):
        """What a task may be waiting for, with the channel that it waits on."""
        conditions = {("a message", it): self._mailbox.has_unread(it) for it in self.channels}
        if letter := self.next_letter:
            conditions["room to send", letter.channel] = self.can_send()
        if self.owes_a_reply:
            conditions["room to reply", None] = self.can_reply()
        if self._question:
            conditions["the last reply", self._question.number] = not self._question.unanswered
        return conditions

    def _check_wakes(self, new_effects):
        woken = {effect.topic for effect in new_effects if isinstance(effect, effects.Wake)}
        for (name, channel), holds in self._conditions().items():
            if holds and (name, channel) in self._awaited and self._record.assembled:
                # A sender waits for its accounts on the channel, and for the connection on `None`.
                topics = {channel, None} if name.startswith("room") else {channel}
                require(woken & topics, f"a task is woken for {name}")

    def _look_in_the_inboxes(self):
        """Note what the body has read, and what it would find if it read on."""
        record, mailbox = self._record, copy.deepcopy(self._mailbox)
        got = [it for it in record.got if it[2] in record.taken]
        for channel in self.channels:
            while mailbox.has_unread(channel):
                delivery, _ = mailbox.take(channel)
                got.append((delivery.sender, channel, _number(delivery.value)))
        record.got = tuple(sorted(got, key=lambda it: it[:2]))
