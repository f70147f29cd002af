"""A submission: its spec, plan, status, results and public record."""
