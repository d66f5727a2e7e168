"""A PostgreSQL server in a temporary folder, which listens only on a socket there."""

import itertools
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

USER, PASSWORD = "tester", "made-up-7f3a"
MISSING = "PostgreSQL is needed: install Debian's or conda-forge's, and put its initdb on the PATH"


class Server:
    def __init__(self, folder):
        found = shutil.which("initdb") or max(
            Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
        )
        assert found, MISSING
        self.programs, self.folder = Path(found).resolve().parent, Path(folder)
        self.user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self.numbers = itertools.count()

    def create(self):
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            for path in self.folder, self.folder / "password":
                shutil.chown(path, self.user)
        login = f"--username={USER}", "--pwfile=password", "--auth=scram-sha-256"
        self.run("initdb", *login, "--encoding=UTF8", "--no-locale", "--no-sync")

    def control(self, action):
        options = f"-c listen_addresses= -k {self.folder}"
        self.run("pg_ctl", action, "--wait", "--mode=fast", "--log=log", f"--options={options}")

    def run(self, program, *arguments):
        command = [self.programs / program, "--pgdata", self.folder / "data", *arguments]
        subprocess.run(
            command, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL
        )

    def url(self, database):
        return f"postgresql://{USER}:{PASSWORD}@/{database}?host={self.folder}"

    @contextmanager
    def pooled(self, url):
        """The same database through PgBouncer in transaction mode, on one server connection."""
        program = shutil.which("pgbouncer", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
        assert program, "PgBouncer is needed: install Debian's"
        (self.folder / "users").write_text(f'"{USER}" "{PASSWORD}"')
        (self.folder / "pooler.ini").write_text(
            f"[databases]\n* = host={self.folder}\n[pgbouncer]\npool_mode = transaction\n"
            f"unix_socket_dir = {self.folder}\nlisten_port = 6432\ndefault_pool_size = 1\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
        )
        command = [program, "--quiet", "pooler.ini"]
        with subprocess.Popen(command, cwd=self.folder, user=self.user) as pooler:
            try:
                while not (self.folder / ".s.PGSQL.6432").exists():
                    assert pooler.poll() is None
                    time.sleep(0.02)
                yield f"{url}&port=6432"
            finally:
                pooler.terminate()

    def new_database(self):
        import psycopg

        name = f"store_{next(self.numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)


@contextmanager
def running():
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        server = Server(folder)
        server.create()
        server.control("start")
        try:
            yield server
        finally:
            server.control("stop")
