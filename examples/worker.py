from collections.abc import Callable

import redis

gate = redis.Redis(port=6380, socket_timeout=60)  # longer than any WAIT


def may_send_mail(tenant: str, plan: str) -> bool:
    allowed, remaining, retry_after_ms, take_id = gate.execute_command(
        "RL.TAKE", "mail", tenant, "PLAN", plan, "WAIT", 5000)
    return allowed == 1


def export(tenant: str, estimate: int, write_rows: Callable[[], int]) -> bool:
    allowed, _, _, take_id = gate.execute_command("RL.TAKE", "exports", tenant, estimate)
    if not allowed:
        return False
    rows = 0
    try:
        rows = write_rows()
    finally:
        gate.execute_command("RL.SETTLE", "exports", tenant, take_id, rows)
    return True
