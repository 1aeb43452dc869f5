"""Run several `tune_models.py` workers against a local server, and display their progress.

Usage: python examples/demo.py [BUDGET]
"""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, wait

import tune_models
from rich.progress import MofNCompleteColumn, Progress

import qomax_server

WORKER_COUNT = min(4, max(2, os.process_cpu_count() or 1))


def main(budget: int = 150) -> None:
    with qomax_server.local() as client, ProcessPoolExecutor(WORKER_COUNT) as pool:
        study = tune_models.create_study(client, budget)
        family_names = ", ".join(tune_models.MODEL_BY_FAMILY)
        print(f"{WORKER_COUNT} workers are choosing among {family_names}", flush=True)
        futures = [pool.submit(tune_models.run_worker, study) for _ in range(WORKER_COUNT)]
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
            task_id = progress.add_task("starting", total=budget)
            is_running = True
            while is_running:
                is_running = bool(wait(futures, timeout=0.5).not_done)
                if (status := study.status()).best:
                    label = f"best {status.best.reward:.4f}, leader {status.leader or '-':6}"
                    progress.update(task_id, completed=status.spent, description=label)
        for future in futures:
            future.result()

        client_env = {"QOMAX_ADDRESS": client.address, "QOMAX_TOKEN": client.token}
        command = [sys.executable, "-m", "qomax_server", "status", study.name]
        subprocess.run(command, env=os.environ | client_env, check=True)
        if best := study.status().best:
            model = tune_models.MODEL_BY_FAMILY[best.arm](**best.params)
            print(f"\nThe best model, with accuracy {best.reward:.4f}: {model}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
