model: { name: ncsnpp, fir: false }
data: { num_channels: 3 }
