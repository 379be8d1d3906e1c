# From samples to results.json, and from that to the tables and the plot's data.

def summary:
  sort as $all
  | {median: (($all[(length - 1) / 2 | floor] + $all[length / 2 | floor]) / 2),
     min: $all[0], max: $all[-1], samples: .};

def meets($target):
  ($target | split(" ")) as [$relation, $bound]
  | if $relation == "<=" then . <= ($bound | tonumber)
    elif $relation == ">=" then . >= ($bound | tonumber)
    elif $relation == ">" then . > ($bound | tonumber)
    else null end;

def row:
  $ARGS.named as {$section, $title, $unit, $target, $peer, $samples}
  | {$section, $title, $unit, $target, $peer}
  | if $samples == [] then . else
      .ours = ($samples | map(.[0]) | summary)
      | if $peer == "" then . else
          .theirs = ($samples | map(.[1]) | summary)
          | .ratio = ($samples | map(.[0] / ([.[1], 1e-9] | max)) | summary)
        end
      | .met = ((.ratio // .ours).median | meets($target))
    end;

def points:
  $ARGS.named as {$plot, $bytes, $samples}
  | select($samples != [])
  | $ARGS.positional | to_entries[] as {$key, $value}
  | {$plot, series: $value, $bytes} + ($samples | map(.[$key]) | summary);

# Three significant digits, and every digit before the point.
def figure:
  if . == 0 then "0" else
    pow(10; [2 - (fabs | log10 | floor), 0] | max) as $scale | . * $scale | round / $scale | tostring
  end;

def cells: "| \(join(" | ")) |";

def table_head($section):
  "\n### \($section)\n",
  (["Measurement", "softverbs", "Beside", "Ratio", "Range", "Target", "Met"] | cells),
  (["---", "---:", "---", "---:", "---", "---", "---"] | cells);
def table_head: table_head($ARGS.named.section);

def table_line:
  .unit as $unit
  | def amount: "\(.median | figure) \($unit)" | rtrimstr(" ");
  [.title,
   (.ours | if . then amount else "failed" end),
   (if .theirs then "\(.peer): \(.theirs | amount)" else .peer end),
   (.ratio | if . then .median | figure else "" end),
   (.ratio // .ours | if . then "\(.min | figure) to \(.max | figure)" else "" end),
   (.target | sub("<="; "≤") | sub(">="; "≥")),
   (if .met then "yes" elif .met == false then "**no**" else "" end)]
  | cells;

def page:
  "\(.machine); \(.date). Medians of \(.rounds) rounds. The range and the target are those of the",
  "ratio, where there is one.",
  (.rows as $rows | $rows | keys[] as $i | $rows[$i]
   | (select($i == 0 or $rows[$i - 1].section != .section) | table_head(.section)), table_line);

# A gnuplot data block for each plot, with a set of lines for each series.
def plot_data:
  .points as $points
  | ("latency", "bandwidth") as $plot
  | ($points | map(select(.plot == $plot)) | group_by(.series)) as $all
  | "$\($plot) << END",
    ($all[] | "bytes \(.[0].series | tojson)", (.[] | "\(.bytes) \(.median) \(.min) \(.max)"), "", ""),
    "END",
    "\($plot)_series = \($all | length)";
