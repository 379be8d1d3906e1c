//! A cluster in a terminal, which tmux provides.

use super::{Desk, add_all};
use crate::plan::{Need, Plan};

/// Types into an interactive shell. The terminal ends with the script, even if that is killed.
fn in_terminal(desk: &Desk, script: &str) {
    desk.run(&format!(
        r#"export SHELL=/bin/sh
           setpriv --pdeathsig KILL tmux -S tmux -f /dev/null -D & trap "screen | grep . || :; kill $!" EXIT
           await test -S tmux
           tmux -S tmux new-session -d -x 150 -y 100 'PS1="\h> " bash --norc'
           screen() {{ tmux -S tmux capture-pane -p; }}
           shows() {{ screen | grep -q "$1"; }}
           keys() {{ tmux -S tmux send-keys "$@"; }}
           {script}"#
    ));
}

fn control_c_and_control_z_reach_the_command_once(desk: &mut Desk) {
    desk.script(
        "inside",
        r#"trap 'echo INT >>signals' INT; echo "$1 ready"
           until read line; do :; done; echo "$1 read $line""#,
    );
    in_terminal(
        desk,
        r#"for prefix in env 'softverbs on node2 --'; do
               round=$((round + 1)); rm -f signals
               keys "softverbs cluster -- $prefix sh inside $round" Enter; await shows "^$round ready"
               keys C-c; await test -e signals
               keys C-z; await shows Stopped; keys "clear; echo $round stopped" Enter; await shows "^$round stopped"
               keys fg Enter; await shows "^softverbs cluster"; keys word Enter; await shows "^$round read word"
               keys 'wait; echo status $?' $round Enter; await shows "^status 0$round"
               is "$(cat signals)" INT
           done"#,
    );
}

fn a_shell_in_the_cluster_has_job_control(desk: &mut Desk) {
    desk.script("outer", "softverbs cluster -- bash --norc; echo back; read line; echo got $line");
    in_terminal(
        desk,
        r#"keys 'sh outer' Enter; await shows ^node1
           keys 'sh -c "echo asleep; exec sleep 1000"' Enter; await shows ^asleep
           keys C-z; await shows Stopped
           keys 'disown %1; exit 0' Enter; await shows ^back
           keys word Enter; await shows '^got word'
           fails shows 'no job control'"#,
    );
}

fn top_shows_every_host(desk: &mut Desk) {
    desk.script("inside", "ssh node2 rping -s >/dev/null 2>&1 & rping -s >/dev/null 2>&1 & exec softverbs top --interval 0.1");
    in_terminal(
        desk,
        "keys 'softverbs cluster -- sh inside; echo status $?' Enter
         await shows 'node1 .* rping'; await shows 'node2 .* rping'; keys q; await shows '^status 0'",
    );
}

pub fn add_tests(plan: &mut Plan) {
    add_all!(
        plan,
        &[Need::Program("tmux"), Need::Program("rping")],
        control_c_and_control_z_reach_the_command_once,
        a_shell_in_the_cluster_has_job_control,
        top_shows_every_host,
    );
}
