# Follows the data blocks that report.rs writes. Series come in the order of their names.
set terminal pngcairo size 1100,480 font "sans-serif,10" noenhanced
set multiplot layout 1,2 margins 0.08,0.97,0.2,0.92 spacing 0.1
set logscale xy
set xrange [6:1400000]
set xtics ("8 B" 8, "256 B" 256, "4 KiB" 4096, "64 KiB" 65536, "1 MiB" 1048576) nomirror
set ytics nomirror
set border 3
set grid linetype 1 linecolor "#e0e0e0"
set style fill transparent solid 0.12 noborder

set style line 1 linecolor "#0072b2" linewidth 1.5 dashtype 2 pointtype 6 pointsize 0.6
set style line 2 linecolor "#555555" linewidth 1.5 dashtype 2 pointtype 4 pointsize 0.6
set style line 3 linecolor "#0072b2" linewidth 2.5 pointtype 7 pointsize 0.6
set style line 4 linecolor "#d55e00" linewidth 2.5 pointtype 5 pointsize 0.6
set style line 5 linecolor "#009e73" linewidth 2.5 pointtype 9 pointsize 0.7

# The median as a line, in a band from the least to the greatest.
lines(plot) = sprintf("for [i=1:%s_series] $%s index i-1 using 1:3:4 with filledcurves linestyle i notitle, \
    for [i=1:%s_series] $%s index i-1 using 1:2 with linespoints linestyle i title columnheader(2)", \
    plot, plot, plot, plot)

set key at screen 0.52,0.02 center bottom vertical maxrows 2 Left reverse
set title "Latency of a Send, one way (lower is better)"
set ylabel "µs"
if (latency_series) { eval "plot ".lines("latency") }

if (latency_series) { unset key }
set title "Bandwidth of Writes (higher is better)"
set ylabel "MiB/s"
if (bandwidth_series) { eval "plot ".lines("bandwidth") }
unset multiplot
