# Your own machines, over SSH. Fill in the addresses and the user, then, from this folder:
#
#   ray up cluster.yaml
#   ray exec cluster.yaml 'cd ~/playfield && python launch.py --algo rainbow --address auto'
#
# Each machine needs make, rsync and Python 3.11 or 3.12 with venv. See docs/cluster.md.
cluster_name: playfield

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu

auth_mode: token

file_mounts:
  ~/playfield: .
rsync_exclude: [.git, .venv, runs, __pycache__]
rsync_filter: [.gitignore]

setup_commands:
  - make -C ~/playfield setup
  # Ray's own commands on a node run in a login shell, and must find `ray`.
  - >-
    grep -qs playfield/.venv ~/.profile ||
    echo 'export PATH="$HOME/playfield/.venv/bin:$PATH"' >> ~/.profile

head_start_ray_commands:
  - ~/playfield/.venv/bin/ray stop
  # With the local provider, Ray 2.61's default autoscaler never starts the workers.
  - >-
    RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_REPORT_URL= ~/playfield/.venv/bin/ray start --head
    --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ~/playfield/.venv/bin/ray stop
  - ~/playfield/.venv/bin/ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
