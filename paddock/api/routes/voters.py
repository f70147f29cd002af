"""Voter screening, voiding a voter and undoing an import."""

from fastapi import APIRouter

router = APIRouter()
