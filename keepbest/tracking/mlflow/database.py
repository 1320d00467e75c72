"""Creating the embedded MLflow's database, all or nothing.

MLflow makes its tables in many steps, and cannot open a database whose making was interrupted.
"""

import shutil

from filelock import FileLock

from keepbest.system.home import home_folder
from keepbest.tracking.servers import addresses


def create_if_absent() -> None:
    database = addresses.embedded_mlflow_file()
    if database.exists():
        return
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with FileLock(home_folder("mlflow/locks") / "creating"):
        if not database.exists():
            shutil.rmtree(database.parent / "unfinished", ignore_errors=True)
            draft = home_folder("mlflow/unfinished") / database.name
            SqlAlchemyStore(f"sqlite:///{draft}", str(home_folder("mlflow/artifacts"))).engine.dispose()
            draft.replace(database)
            shutil.rmtree(draft.parent)
