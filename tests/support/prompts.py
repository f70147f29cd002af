"""Fits a conversation to a budget with a formatter, without a tokenizer."""

from domain.chat import fitting
from domain.chat.draft import Draft
from domain.chat.prompt import FormatterPrompt


def fit_and_report(formatter, chat, budget, count=len):
    return fitting.fit(FormatterPrompt(formatter, chat), Draft.of(chat), budget, count)


def fit(formatter, chat, budget, count):
    return fit_and_report(formatter, chat, budget, count)[0]
