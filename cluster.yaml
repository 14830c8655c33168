# Your own machines, over SSH. Fill in the addresses and the user, then, from this folder:
#
#   ray up cluster.yaml
#   ray exec cluster.yaml 'ray job submit -- sh -c "cd ~/playfield && python launch.py --algo rainbow"'
#
# Each machine needs rsync, and Python 3.11 or 3.12 (the same on all). See docs/cluster.md.
cluster_name: playfield

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  # The head starts the workers. Unless it can already log in to them, name a key for Ray to copy to it.
  # ssh_private_key: ~/.ssh/playfield

auth_mode: token

file_mounts:
  ~/playfield: .
rsync_exclude: [.git, .venv, runs, data, __pycache__]
rsync_filter: [.gitignore]

setup_commands:
  - sh ~/playfield/cluster/deploy/set-up-node.sh

head_start_ray_commands:
  - ray stop
  # With the local provider, Ray 2.61's default autoscaler never starts the workers.
  # A job that is stopped gets time to save.
  - >-
    ulimit -n "$(ulimit -Hn)"; RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_REPORT_URL=
    RAY_JOB_STOP_WAIT_TIME_S=600 ray start --head
    --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
